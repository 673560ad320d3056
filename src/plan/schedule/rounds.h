#pragma once

// A phase cut into rounds of bounded size. In each a rank packs its cells, they travel, and it
// unpacks or reduces those that it got.

#include <vector>

#include "core/function_ref.h"
#include "plan/schedule/exchange.h"

namespace restride::plan {

/// The buffers, from `first` on, that hold one round's bytes to or from each peer.
struct Cells {
  int first = 0;

  int to(int peer) const { return first + 2 * peer; }
  int from(int peer) const { return first + 2 * peer + 1; }
  bool contains(int buffer) const { return buffer >= first; }
  int peer_of(int buffer) const { return (buffer - first) / 2; }
  bool is_outgoing(int buffer) const { return (buffer - first) % 2 == 0; }
};

struct RoundOptions {
  Cells cells;
  int64_t cell_bytes = 0;
  /// A contiguous box travels from, or to, its place in the tensor, and skips the cell.
  bool sends_directly = false;
  bool receives_directly = false;
};

struct Round {
  std::vector<Move> pack;
  Transfer transfer;
  std::vector<Move> unpack;
};

/// Sender and receiver cut at the same places, because only shapes decide. There is at least one
/// round.
std::vector<Round> cut_into_rounds(const Phase& phase, const RoundOptions& options);

/// Visits row-major stretches of `shape` that are boxes of at most `most` elements: (2, 3, 4) by 9
/// is (1, 2, 4), (1, 1, 4), and those two again.
void for_each_slab(const Dims& shape, int64_t most, FunctionRef<void(const Box& slab)> visit);
Operand starting_at(Operand operand, const Dims& start);
bool is_row_major(const Dims& shape, const Operand& operand);

}  // namespace restride::plan
