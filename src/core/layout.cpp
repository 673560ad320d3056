#include "restride/core/layout.h"

#include <bitset>
#include <cstdlib>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/shape.h"

namespace restride {
namespace {

bool in_range(int64_t value) { return -kMaxElements <= value && value <= kMaxElements; }

bool offsets_in_range(const Dims& shape, const Dims& strides, int64_t offset) {
  if (!in_range(offset)) return false;
  int64_t reach = std::abs(offset);
  for (int d = 0; d < shape.size(); ++d) {
    int64_t span = 0;
    if (!in_range(strides[d]) ||
        __builtin_mul_overflow(std::abs(strides[d]), std::max<int64_t>(shape[d] - 1, 0), &span) ||
        !in_range(span)) {
      return false;
    }
    reach += span;
  }
  return in_range(reach);
}

/// The wrapped `dims`, each of which may appear once.
Dims distinct_dims(std::string_view op, const Dims& dims, int ndim) {
  std::bitset<kMaxDims> seen;
  Dims wrapped;
  for (const int64_t dim : dims) {
    const int d = wrap_dim(op, dim, ndim);
    RESTRIDE_CHECK(!seen[d], "{}: {} names dimension {} twice", op, to_string(dims), d);
    seen[d] = true;
    wrapped.push_back(d);
  }
  return wrapped;
}

}  // namespace

Layout::Layout(const Dims& shape, const Dims& strides, int64_t offset)
    : shape_(shape), strides_(strides), offset_(offset), numel_(checked_numel("layout", shape)) {
  RESTRIDE_CHECK(shape.size() == strides.size(), "layout: shape {} and strides {} differ in length",
                 to_string(shape), to_string(strides));
  RESTRIDE_CHECK(offsets_in_range(shape, strides, offset),
                 "layout: shape {} with strides {} and offset {} reaches beyond 2^58 elements",
                 to_string(shape), to_string(strides), offset);
}

Layout Layout::contiguous(const Dims& shape) {
  Layout layout;
  layout.numel_ = checked_numel("layout", shape);
  layout.shape_ = layout.strides_ = shape;
  int64_t stride = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    layout.strides_[d] = stride;
    stride *= std::max<int64_t>(shape[d], 1);
  }
  return layout;
}

bool Layout::is_contiguous() const {
  int64_t expected = 1;
  for (int d = ndim() - 1; d >= 0 && numel_ > 0; --d) {
    if (shape_[d] != 1 && strides_[d] != expected) return false;
    expected *= shape_[d];
  }
  return true;
}

int64_t Layout::min_offset() const {
  int64_t result = offset_;
  for (int d = 0; d < ndim(); ++d) result += std::min<int64_t>(strides_[d], 0) * (shape_[d] - 1);
  return result;
}

int64_t Layout::max_offset() const {
  int64_t result = offset_;
  for (int d = 0; d < ndim(); ++d) result += std::max<int64_t>(strides_[d], 0) * (shape_[d] - 1);
  return result;
}

Layout Layout::slice(int64_t dim, std::optional<int64_t> start, std::optional<int64_t> stop,
                     int64_t step) const {
  const int d = wrap_dim("slice", dim, ndim());
  RESTRIDE_CHECK(step != 0, "slice: the step must not be 0");
  const int64_t size = shape_[d];
  step = std::clamp(step, -kMaxElements, kMaxElements);
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = lowest + size;
  const auto resolve = [&](std::optional<int64_t> bound, int64_t absent) {
    if (!bound) return absent;
    return std::clamp(*bound < 0 ? *bound + size : *bound, lowest, highest);
  };
  const int64_t first = resolve(start, step > 0 ? lowest : highest);
  const int64_t last = resolve(stop, step > 0 ? highest : lowest);
  const int64_t distance = step > 0 ? last - first : first - last;
  const int64_t count = ceil_div(std::max<int64_t>(distance, 0), std::abs(step));

  Layout result = *this;
  result.shape_[d] = count;
  if (count > 0) result.offset_ += first * strides_[d];
  if (count > 1) result.strides_[d] *= step;
  result.numel_ = product(result.shape_);
  return result;
}

Layout Layout::select(int64_t dim, int64_t index) const {
  const int d = wrap_dim("select", dim, ndim());
  if (index < -shape_[d] || index >= shape_[d]) {
    fail<IndexError>("select: index {} is outside dimension {} of size {}", index, d, shape_[d]);
  }
  Layout result = *this;
  result.offset_ += (index < 0 ? index + shape_[d] : index) * strides_[d];
  result.shape_.erase(d);
  result.strides_.erase(d);
  result.numel_ = product(result.shape_);
  return result;
}

Layout Layout::unsqueeze(int64_t dim) const {
  const int d = wrap_dim("unsqueeze", dim, ndim() + 1);
  Layout result = *this;
  result.shape_.insert(d, 1);
  result.strides_.insert(
      d, d == ndim() ? 1 : std::clamp(strides_[d] * shape_[d], -kMaxElements, kMaxElements));
  return result;
}

Layout Layout::permute(const Dims& dims) const {
  RESTRIDE_CHECK(dims.size() == ndim(), "permute: {} must name each of the {} dimensions",
                 to_string(dims), ndim());
  Layout result = *this;
  int to = 0;
  for (const int64_t from : distinct_dims("permute", dims, ndim())) {
    result.shape_[to] = shape_[static_cast<int>(from)];
    result.strides_[to++] = strides_[static_cast<int>(from)];
  }
  return result;
}

Layout Layout::transpose(int64_t dim0, int64_t dim1) const {
  const int a = wrap_dim("transpose", dim0, ndim());
  const int b = wrap_dim("transpose", dim1, ndim());
  Layout result = *this;
  std::swap(result.shape_[a], result.shape_[b]);
  std::swap(result.strides_[a], result.strides_[b]);
  return result;
}

Layout Layout::flip(const Dims& dims) const {
  Layout result = *this;
  for (const int64_t d : distinct_dims("flip", dims, ndim())) {
    result = result.slice(d, std::nullopt, std::nullopt, -1);
  }
  return result;
}

Layout Layout::expand(const Dims& shape) const {
  const auto refuse = [&] {
    fail("expand: shape {} does not broadcast to {}", to_string(shape_), to_string(shape));
  };
  const int added = shape.size() - ndim();
  if (added < 0) refuse();
  Dims sizes = shape;
  Dims strides = Dims::filled(shape.size(), 0);
  for (int d = 0; d < ndim(); ++d) {
    int64_t& size = sizes[added + d];
    if (size == -1 || size == shape_[d]) {
      size = shape_[d];
      strides[added + d] = strides_[d];
    } else if (shape_[d] != 1) {
      refuse();
    }
  }
  checked_numel("expand", sizes);
  return {sizes, strides, offset_};
}

std::optional<Layout> Layout::reshape(const Dims& shape) const {
  Layout result = contiguous(infer_shape(shape, numel_));
  result.offset_ = offset_;
  if (is_contiguous()) return result;

  // From the inside out, carve each new dimension from a run of evenly spaced old elements.
  int old_dim = ndim();
  int64_t run = 1;
  int64_t stride = 1;
  for (int d = result.ndim() - 1; d >= 0; --d) {
    const int64_t size = result.shape_[d];
    while (run % size != 0) {
      if (shape_[--old_dim] == 1) continue;
      if (run == 1) stride = strides_[old_dim];
      if (strides_[old_dim] != stride * run) return std::nullopt;
      run *= shape_[old_dim];
    }
    result.strides_[d] = size == 1 ? 1 : stride;
    stride *= size;
    run /= size;
  }
  return result;
}

}  // namespace restride
