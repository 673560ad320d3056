#pragma once

// One rank's part of an exchange between processes, which cannot reach each other's tensors. Boxes
// travel in streams, row-major. Both ends of a stream list the same shapes in the same order, and
// neither knows the other's strides.

#include <cstdint>
#include <span>
#include <vector>

#include "plan/move.h"

namespace restride {

/// As the buffer of a move's source: the next box in the stream from that rank.
constexpr int stream_from(int64_t rank) { return ~static_cast<int>(rank); }
constexpr bool is_stream(int buffer) { return buffer < 0; }
constexpr int sender_of(int buffer) { return ~buffer; }

/// A box of one of this rank's tensors.
struct Parcel {
  Dims shape;
  Operand at;

  Parcel slice(int dim, Interval range) const;
};

/// A part of an exchange that all ranks go through together. The streams that meet in a reduction
/// have had equal shapes up to there, so that they arrive in step.
struct Phase {
  struct Send {
    int peer = 0;
    Parcel parcel;
  };

  /// A rank has one stream, which each of its `readers` takes whole, and not one to each peer. The
  /// peer of its sends is the rank itself.
  bool is_shared = false;
  std::vector<int> readers{};
  std::vector<Send> sends{};
  std::vector<Move> moves{};
  /// The moves write where the sends have just read.
  bool is_in_place = false;
};

using Exchange = std::vector<Phase>;

/// Some ranks of a group, in the order of their pieces, and the one whose part is being planned.
struct Team {
  std::vector<int> ranks;
  int own = 0;

  static Team whole(int size, int own);
  int size() const { return static_cast<int>(ranks.size()); }
  int position() const;
};

/// Member i gets `inputs[i]`, and `outputs[i]` comes from it.
Phase exchange_phase(const Team& team, std::span<const Parcel> inputs,
                     std::span<const Parcel> outputs, bool is_in_place);

/// The readers get `input`, and `outputs[i]` comes from member i. Others have no outputs.
Phase gather_phase(const Team& team, std::span<const int> readers, const Parcel& input,
                   std::span<const Parcel> outputs, bool is_in_place);

/// Member i reduces everyone's `inputs[i]`.
Phase reduce_scatter_phase(const Team& team, std::span<const Parcel> inputs, const Parcel& output,
                           const Expr& expr);

/// Each reader reduces everyone's `input`. Others have no output.
Phase reduce_phase(const Team& team, std::span<const int> readers, const Parcel& input,
                   const Parcel* output, const Expr& expr);

/// `whole` cut `parts` ways along `dim`: into `sizes`, or without them as Shard cuts.
std::vector<Parcel> cut_parcel(const Parcel& whole, int dim, int parts,
                               std::span<const int64_t> sizes = {});

/// Whether a reduction that `ranks` ranks all want is better computed in pieces, which they then
/// gather. That takes a second round, but each rank reads the data twice and not `ranks` times.
bool reduces_in_pieces(int64_t ranks, int64_t size_bytes);
/// The outermost dimension that gives nearly equal pieces, or else the longest.
int dim_for_pieces(const Dims& shape, int64_t ranks);

/// `hosts` has an entry per rank. If several hosts have the same number of ranks each, one copy of
/// the data leaves each host.
Exchange plan_all_reduce(std::span<const int> hosts, int rank, const Parcel& input,
                         const Parcel& output, Reduction reduction, bool is_in_place);

}  // namespace restride
