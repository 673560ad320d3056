#include "plan/fusion/inner_extent.h"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.h"

namespace restride::plan {
namespace {

int64_t elements_after(const Dims& shape, int dim) {
  return std::reduce(shape.begin() + dim + 1, shape.end(), int64_t{1}, std::multiplies());
}

}  // namespace

int64_t inner_extent(const Layout& layout) {
  if (layout.numel() == 0) return 0;
  int64_t extent = 1;
  for (int d = layout.ndim() - 1; d >= 0; --d) {
    if (layout.shape()[d] != 1 && layout.strides()[d] != extent) break;
    extent *= layout.shape()[d];
  }
  return extent;
}

int64_t inner_extent_after_reshape(int64_t extent, const Dims& new_shape) {
  if (extent == 0 || product(new_shape) == 0) return 0;
  int64_t covered = 1;
  for (int d = new_shape.size() - 1; d >= 0; --d) {
    const int64_t part = std::gcd(extent / covered, new_shape[d]);
    covered *= part;
    if (part != new_shape[d]) break;
  }
  return covered;
}

int64_t inner_extent_after_resize(int64_t extent, const Dims& shape, int dim, int64_t before,
                                  int64_t after) {
  const int64_t new_size = shape[dim] + before + after;
  const int64_t inner = elements_after(shape, dim);
  if (extent == 0 || new_size == 0 || inner == 0) return 0;
  if ((before == 0 && after == 0) || extent % inner != 0) return extent;
  const int64_t along = std::gcd(extent / inner, shape[dim]);
  return inner * std::min(std::gcd(along, std::gcd(before, after)), new_size);
}

int64_t inner_extent_after_break(int64_t extent, const Dims& shape, int dim) {
  return extent == 0 ? 0 : std::gcd(extent, elements_after(shape, dim));
}

}  // namespace restride::plan
