#pragma once

// Plans a tile's permutation as square transposes in vector registers.

#include <optional>

#include "backends/cpu/tiles/axes.h"

namespace restride::cpu {

struct TransposePlan {
  Transpose table;
  double cycles;
  /// The byte after the last that it loads. It can lie beyond the tile's source.
  int64_t src_end;
};

/// The cheapest way to do `move` by register transposes, if there is one. Columns of a window that
/// belong to no element are stored at `spare_offset`, which has room for one destination row.
std::optional<TransposePlan> plan_transpose(const TileMove& move, int64_t vector_bytes,
                                            int64_t spare_offset);

}  // namespace restride::cpu
