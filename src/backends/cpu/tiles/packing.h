#pragma once

// Copies a tile's source into consecutive cache lines before it is shuffled, as a GEMM packs its
// operands.

#include <optional>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "restride/core/dims.h"

namespace restride::cpu {

/// Rows that lie a large power of two apart share a few sets of each cache, so most of a tile that
/// is only prefetched is gone again before its turn. Its packed copy stays.
struct Packing {
  /// Nothing for a box that the cache can hold where it is.
  static std::optional<Packing> for_box(const Dims& shape, const Dims& strides_bytes,
                                        int64_t element_bytes);

  int64_t lines() const { return std::ssize(offsets) - LineFetch::kCopyLead; }
  int64_t size_bytes() const { return 8 * std::ssize(offsets) + 16 * std::ssize(runs.origins); }

  /// Of the packed box.
  Dims strides_bytes;
  /// For a LineFetch. It rounds runs up to whole lines, and so reads as far as `reach_bytes`.
  std::vector<int64_t> offsets{};
  int64_t reach_bytes = 0;
  /// The same copy, of the box's own bytes alone.
  Runs runs{};
};

}  // namespace restride::cpu
