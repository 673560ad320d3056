#pragma once

// Turns a thread's number into offsets within a tile, without division.

#include <vector>

#include "backends/gpu/kernels/table.h"
#include "core/arithmetic.h"

namespace restride::gpu {

/// Exact for numbers below 2^16. `size` is at least 2.
inline uint32_t reciprocal(int64_t size) {
  return static_cast<uint32_t>(ceil_div(int64_t{1} << 32, size));
}

/// One digit of an item's number: a dimension of the tile, or steps along the run.
struct Digit {
  int64_t size;
  int dim = -1;
  int64_t position_stride = 0;
};

/// The TileLevels of digits that are given innermost first, and the steps for any operand.
class Levels {
 public:
  explicit Levels(std::vector<Digit> digits) : digits_(std::move(digits)) {
    std::erase_if(digits_, [](const Digit& digit) { return digit.size == 1; });
    if (digits_.empty()) digits_ = {{1}};
  }

  uint32_t count() const { return static_cast<uint32_t>(digits_.size()); }

  std::vector<int64_t> steps(const Dims& strides) const {
    return differences([&](const Digit& digit) { return digit.dim < 0 ? 0 : strides[digit.dim]; });
  }

  std::vector<TileLevel> records(const Dims& image_strides) const {
    const std::vector<int64_t> image = steps(image_strides);
    const std::vector<int64_t> position =
        differences([](const Digit& digit) { return digit.position_stride; });
    std::vector<TileLevel> levels;
    int64_t below = 1;
    for (size_t i = 0; i < digits_.size(); below *= digits_[i++].size) {
      levels.push_back({i == 0 ? 0 : reciprocal(below), static_cast<uint32_t>(image[i]),
                        static_cast<uint32_t>(position[i])});
    }
    return levels;
  }

 private:
  template <class Stride>
  std::vector<int64_t> differences(const Stride& stride_of) const {
    std::vector<int64_t> result;
    int64_t reached = 0;
    for (const Digit& digit : digits_) {
      result.push_back(stride_of(digit) - reached);
      reached = stride_of(digit) * digit.size;
    }
    return result;
  }

  std::vector<Digit> digits_;
};

}  // namespace restride::gpu
