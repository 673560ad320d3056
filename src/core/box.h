#pragma once

// Ranges of indices, in one dimension and in several.

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "restride/core/dims.h"

namespace restride {

/// The indices [begin, end).
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  friend auto operator<=>(const Interval&, const Interval&) = default;
};

inline Interval intersect(Interval a, Interval b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

/// Piece `index` of `extent` cut `parts` ways. Late pieces may be empty:
/// 5 cut 4 ways is [0,2) [2,4) [4,5) [5,5).
inline Interval chunk(int64_t extent, int64_t parts, int64_t index) {
  const int64_t step = ceil_div(extent, parts);
  const int64_t begin = std::min(step * index, extent);
  return {begin, std::min(begin + step, extent)};
}

/// A rectangular part of a tensor.
struct Box {
  Dims start;
  Dims shape;

  static Box whole(const Dims& shape) { return {Dims::filled(shape.size(), 0), shape}; }
  friend bool operator==(const Box&, const Box&) = default;
};

}  // namespace restride
