#pragma once

// Chooses the vectors in which a tile is read and written, and pads it against bank conflicts.

#include <vector>

#include "backends/gpu/assignment.h"

namespace restride::gpu {

/// How a part of a tile is cut into vectors.
struct TileRun {
  int lanes = 1;
  /// The run's innermost dimension, whose strides are those of the lanes.
  int lane_dim = 0;
  int64_t length = 1;
  /// Element i is `i / inner` outer steps and `i % inner` inner steps into the image.
  int64_t inner = 1;
  int64_t inner_step = 0;
  int64_t outer_step = 0;
  /// Threads take this many vectors of a run, then the rows, and then the run's next group.
  int64_t group = 1;
  /// The tile's other dimensions, innermost first.
  std::vector<int> rows{};

  int64_t groups() const { return ceil_div(ceil_div(length, lanes), group); }
};

/// `extents` are the part's within the tile.
TileRun choose_run(const Assignment& part, const Dims& extents, const Dims& image_strides);

/// Sets the run's group, and gives the padding for the image's rows, up to `most_bytes`, with which
/// the part's first warp meets the fewest bank conflicts. The arguments are for rows of
/// kTrialPitch.
inline constexpr int64_t kTrialPitch = 1 << 20;
int64_t avoid_conflicts(TileRun& run, const Dims& extents, const Dims& image_strides,
                        int64_t size_bytes, int64_t run_bytes, int64_t most_bytes);

}  // namespace restride::gpu
