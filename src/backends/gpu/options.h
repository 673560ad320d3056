#pragma once

// The tuning that the CUDA and SYCL backends share.

#include <cstdint>

#include "core/arithmetic.h"

namespace restride::gpu {

/// Unpinning waits for the device, so freed blocks are kept.
inline constexpr int64_t kMostCachedPinnedBytes = 16384 * kMiB;

/// The defaults were measured on an H100. Tests shrink them, so that small tensors take every path.
struct Options {
  int64_t tile_bytes = 34 * kKiB;
  /// Smaller plans get smaller tiles, down to this, so that they still fill the device.
  int64_t least_tile_bytes = 4 * kKiB;
  /// Shorter rows go through a tile: the first if their vectors are whole, and else the second.
  int64_t short_row_bytes = 64;
  int64_t short_ragged_row_bytes = 256;
  /// Narrow neighbours share a tile up to this width.
  int64_t joined_row_bytes = 1 * kKiB;
  /// The vectors of long rows count from a multiple of this.
  int64_t boundary_bytes = 128;
  int64_t least_round_blocks = 256;
  /// If not 0, one thread walks each block by lines, and rows are cut into lines of at most this
  /// many elements. It is for a CPU device, which pays in full for each thread's index arithmetic.
  int64_t line_elements = 0;
  /// Larger moves are split, so that kernels count in 32 bits.
  int64_t most_items = int64_t{1} << 30;
};

}  // namespace restride::gpu
