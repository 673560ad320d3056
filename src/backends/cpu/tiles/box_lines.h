#pragma once

// Lists the cache lines of a strided box, for prefetching.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/kernels/prefetch_pipeline.h"
#include "restride/core/dims.h"

namespace restride::cpu {

/// A box as stretches of memory that have no gap as long as a cache line.
struct BoxRuns {
  BoxRuns(const Dims& shape, const Dims& strides_bytes, int64_t element_bytes);

  /// Whether a dimension steps from run to run.
  std::array<bool, kMaxDims> is_outer{};
  int64_t run_bytes;
  /// Of each run's first byte, in the order of the dimensions.
  std::vector<int64_t> starts;
  /// How far a box lies from the one whose runs it continues.
  int64_t continuation = 0;
};

/// An offset in each cache line that a box touches, run by run in the order of its dimensions.
class BoxLines {
 public:
  BoxLines() = default;
  BoxLines(const Dims& shape, const Dims& strides_bytes, int64_t element_bytes);

  /// For the box at `address`, when the one before it was at `previous`. A run's first line is left
  /// out if that box shared it, or if alignment makes it no extra line.
  std::span<const int64_t> at(const std::byte* address, const std::byte* previous) const {
    const bool aligned = strides_aligned_ && offset_in_line(address + first_) == 0;
    return aligned || address - previous == continuation_ ? without_firsts_ : all_;
  }

  int64_t size_bytes() const { return 8 * (std::ssize(all_) + std::ssize(without_firsts_)); }

 private:
  std::vector<int64_t> all_;
  std::vector<int64_t> without_firsts_;
  int64_t first_ = 0;
  int64_t continuation_ = 0;
  bool strides_aligned_ = true;
};

}  // namespace restride::cpu
