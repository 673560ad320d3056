#pragma once

// Lists the cache lines of a strided box, for prefetching.

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/kernels/prefetch_pipeline.h"
#include "restride/core/dims.h"

namespace restride::cpu {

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

  /// How many runs there are if they are told apart by the innermost dimensions alone, and else 0.
  int64_t num_inner_runs() const { return num_inner_runs_; }
  int64_t size_bytes() const { return 8 * (std::ssize(all_) + std::ssize(without_firsts_)); }

 private:
  std::vector<int64_t> all_;
  std::vector<int64_t> without_firsts_;
  int64_t num_inner_runs_ = 0;
  int64_t first_ = 0;
  int64_t continuation_ = 0;  // how far a box lies from the one whose runs it continues
  bool strides_aligned_ = true;
};

}  // namespace restride::cpu
