#pragma once

// Integer arithmetic on sizes and indices.

#include <cstdint>
#include <iterator>

#include "restride/core/dims.h"

namespace restride {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;
inline constexpr int64_t kGiB = 1024 * kMiB;

/// The largest element count or offset. Times 16 bytes, two of them still add without overflow.
inline constexpr int64_t kMaxElements = (int64_t{1} << 58) - 1;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b > 0 ? 1 : 0); }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

inline int64_t product(const Dims& dims) {
  int64_t result = 1;
  for (const int64_t size : dims) result *= size;
  return result;
}

inline int64_t dot(const Dims& a, const Dims& b) {
  int64_t result = 0;
  for (int d = 0; d < a.size(); ++d) result += a[d] * b[d];
  return result;
}

/// The row-major index of element number `flat`: 7 in (2, 4) is (1, 3).
inline Dims unravel(int64_t flat, const Dims& shape) {
  Dims index = Dims::filled(shape.size(), 0);
  for (int d = shape.size() - 1; d >= 0 && flat > 0; --d) {
    index[d] = flat % shape[d];
    flat /= shape[d];
  }
  return index;
}

/// Steps `index` in row-major order. Returns false when it wraps to all zeros.
inline bool next_index(Dims& index, const Dims& shape) {
  for (int d = shape.size() - 1; d >= 0; --d) {
    if (++index[d] < shape[d]) return true;
    index[d] = 0;
  }
  return false;
}

}  // namespace restride
