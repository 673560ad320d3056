#pragma once

// A phase cut into steps of bounded size. In each a rank packs its cells, they travel, and it
// unpacks or reduces those that it got.

#include <vector>

#include "plan/exchange.h"

namespace restride {

struct StepOptions {
  /// The rank's tensors are the buffers before the cells.
  int num_tensors = 0;
  /// The most that one stream carries in a step. It is the same on all ranks.
  int64_t cell_bytes = 0;
  /// A stretch that is contiguous travels from or to its place in the tensor, and skips the cell.
  bool is_direct = false;

  int cell_to(int peer) const { return num_tensors + 2 * peer; }
  int cell_from(int peer) const { return num_tensors + 2 * peer + 1; }
};

/// Consecutive bytes of a stream, and where this rank has them.
struct Stretch {
  int peer;
  int buffer;
  int64_t offset_bytes;
  int64_t size_bytes;
};

struct ExchangeStep {
  std::vector<Move> pack;
  std::vector<Stretch> sends;
  std::vector<Stretch> receives;
  std::vector<Move> unpack;
};

/// Both ends of a stream cut it at the same places, because only shapes decide. There is at least
/// one step.
std::vector<ExchangeStep> cut_into_steps(const Phase& phase, const StepOptions& options);

}  // namespace restride
