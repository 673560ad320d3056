#include "core/shape.h"

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/numbers/dtype_traits.h"

namespace restride {

std::optional<int64_t> try_numel(const Dims& shape) {
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) ||
        count > kMaxElements) {
      return std::nullopt;
    }
  }
  return empty ? 0 : count;
}

int64_t checked_numel(std::string_view op, const Dims& shape) {
  if (const std::optional<int64_t> count = try_numel(shape)) return *count;
  fail("{}: shape {} {}", op, to_string(shape),
       std::ranges::min(shape) < 0 ? "has a negative size"
                                   : "is too large; a tensor has fewer than 2^58 elements");
}

void check_copy_shapes(const Dims& dst, const Dims& src) {
  const int added = dst.size() - src.size();
  for (int d = 0; d < src.size(); ++d) {
    RESTRIDE_CHECK(added >= 0 && (src[d] == 1 || src[d] == dst[added + d]),
                   "copy: the source's shape {} does not broadcast to the destination's, {}",
                   to_string(src), to_string(dst));
  }
}

void check_out_shape(std::string_view op, const Dims& out, const Dims& result) {
  RESTRIDE_CHECK(out == result, "{}: out has shape {}; it must have the result's shape, {}", op,
                 to_string(out), to_string(result));
}

Dims infer_shape(const Dims& shape, int64_t numel) {
  Dims result = shape;
  int64_t* unknown = std::find(result.begin(), result.end(), -1);
  if (unknown != result.end()) {
    RESTRIDE_CHECK(std::find(unknown + 1, result.end(), -1) == result.end(),
                   "reshape: shape {} has more than one -1", to_string(shape));
    *unknown = 1;
    const int64_t known = checked_numel("reshape", result);
    RESTRIDE_CHECK(known > 0, "reshape: -1 in shape {} could be any size", to_string(shape));
    *unknown = numel / known;
  }
  RESTRIDE_CHECK(checked_numel("reshape", result) == numel,
                 "reshape: shape {} cannot hold {} elements", to_string(shape), numel);
  return result;
}

Layout layout_as_real(const Layout& layout, DType dtype) {
  RESTRIDE_CHECK(is_complex(dtype), "view_as_real: the dtype is {}; it must be complex",
                 to_string(dtype));
  Dims shape = layout.shape();
  Dims strides = layout.strides();
  for (int64_t& stride : strides) stride *= 2;
  shape.push_back(2);
  strides.push_back(1);
  return {shape, strides, 2 * layout.offset()};
}

}  // namespace restride
