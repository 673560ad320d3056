#pragma once

// Plans a tile's permutation as byte shuffles, which suit short dimensions.

#include <optional>
#include <vector>

#include "backends/cpu/tiles/axes.h"

namespace restride::cpu {

struct ShufflePlan {
  /// One per pattern: blocks that differ only in where they start share a table.
  std::vector<Shuffle> tables;
  int64_t blocks = 0;
  double cycles = 0;
};

/// A way to do `move` by byte shuffles in under `most_cycles`, if there is one. It loads only from
/// within the source's span, and stores whole aligned blocks from `dst_offset` on: their other
/// bytes are kept if `keep_others`, and else overwritten.
std::optional<ShufflePlan> plan_shuffle(const TileMove& move, int64_t dst_offset, bool keep_others,
                                        double most_cycles);

}  // namespace restride::cpu
