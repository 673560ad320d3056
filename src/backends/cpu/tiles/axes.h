#pragma once

// The form in which the planners of shuffles and transposes see a tile.

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "restride/core/dims.h"

namespace restride::cpu {

struct Axis {
  int64_t size = 1;
  Offsets step;
};

/// A tile's move, as units of bytes that are contiguous on both sides. Axes go from the outermost
/// to the innermost of the destination.
struct TileMove {
  int64_t unit_bytes;
  std::vector<Axis> axes;

  /// Drops and merges what dimensions it can. Destination strides fall.
  TileMove(const Dims& shape, const Dims& src_strides, const Dims& dst_strides,
           int64_t element_bytes);

  int64_t units() const;
  /// The first byte that the source has, and the one after its last.
  int64_t src_begin() const;
  int64_t src_end() const;
};

/// The offsets of all indices, in row-major order.
std::vector<Offsets> enumerate(std::span<const Axis> axes);

/// The move as a loop over `move.axes[loop_axis]` from every index of the others.
Runs to_runs(const TileMove& move, size_t loop_axis);

}  // namespace restride::cpu
