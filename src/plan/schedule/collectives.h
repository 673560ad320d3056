#pragma once

// Plans collectives, in one process or between many. Arguments have been validated.

#include <span>

#include "plan/move/tensor_moves.h"
#include "plan/schedule/exchange.h"

namespace restride::plan {

/// What a participant that this process holds gives and gets.
struct RankParts {
  int rank = 0;
  /// One for each participant, or in a shared collective one for all.
  std::vector<Part> inputs{};
  /// One from each participant, or their one reduction. None if it gets nothing.
  std::vector<Part> outputs{};
  /// What it would give itself is there already.
  bool is_in_place = false;
};

/// Every collective has this form: each participant gets a piece from each, and keeps them side by
/// side or reduces them.
struct Pattern {
  /// The participants, in the order of their pieces.
  std::span<const int> ranks;
  /// If given, these participants all get the same piece, and the others nothing.
  std::optional<std::span<const int>> readers{};
  std::optional<Expr> reduction{};
};

/// `local` has one participant, or all of them in order.
Phase plan_phase(const Pattern& pattern, std::span<const RankParts> local);

/// A collective whose ranks are all in this process. Each gets its piece along `split_dim` of every
/// input, or without one the whole, and reduces them or else joins them along `concat_dim`.
Plan plan_local_collective(OpTensors tensors, std::optional<int> split_dim, int concat_dim,
                           const std::optional<Expr>& reduction);

struct AllReduce {
  /// For each rank, a number that it shares with the others on its host.
  std::span<const int> hosts;
  int rank = 0;
  Part input;
  Part output;
  Expr expr;
  bool is_in_place = false;
  /// The sum between hosts is left to the transport.
  bool is_native_between_hosts = false;
  /// Equal pieces are gathered by the transport's own collective.
  bool has_native_gather = false;
};

/// If several hosts have the same number of ranks each, one copy of the data leaves each host.
Exchange plan_all_reduce(const AllReduce& call);

/// 0 to `size` - 1.
std::vector<int> all_ranks(int size);

/// `whole` cut `parts` ways along `dim`: into `sizes`, or without them as Shard cuts.
std::vector<Part> cut_part(const Part& whole, int dim, int parts,
                           std::span<const int64_t> sizes = {});

/// `whole` with a new first dimension, which counts its `parts` equal pieces along `dim`.
Part by_piece(Part whole, int dim, int parts);

/// Whether a reduction that `ranks` ranks all want is better computed in pieces, which they then
/// gather. That takes a second phase, but each rank reads the data twice and not `ranks` times.
bool reduces_in_pieces(int64_t ranks, int64_t size_bytes);
/// The outermost dimension that gives nearly equal pieces, or else the longest.
int dim_for_pieces(const Dims& shape, int64_t ranks);
/// The phase in which `ranks` complete `pieces`, of which each has its own.
Phase gather_pieces(std::span<const int> ranks, int rank, std::vector<Part> pieces);

}  // namespace restride::plan
