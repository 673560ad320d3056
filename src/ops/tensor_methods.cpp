// The methods of Tensor that run ops.

#include "core/check.h"
#include "core/shape.h"
#include "restride/ops/ops.h"
#include "restride/runtime/stream.h"
#include "runtime/device/call_site.h"
#include "runtime/device/runtime.h"
#include "runtime/exec/safeguard.h"

namespace restride {

const Tensor& Tensor::fill_(const Scalar& value, Where where) const {
  fill(*this, value, where);
  return *this;
}

const Tensor& Tensor::copy_(const Tensor& src, bool non_blocking, Where where) const {
  copy(*this, src, non_blocking, where);
  return *this;
}

Tensor Tensor::clone(Where where) const { return contiguous(*this, {}, where); }

Tensor Tensor::to(DType dtype, Where where) const {
  return dtype == dtype_ ? *this : contiguous(*this, {.dtype = dtype}, where);
}

Tensor Tensor::to(Device device, bool non_blocking, Where where) const {
  runtime::Runtime::of(device);
  if (device == this->device()) return *this;
  const runtime::CallScope scope(where);
  Tensor result = empty(shape(), dtype_, device, non_blocking && device == Device());
  copy(result, *this, non_blocking);
  return result;
}

Tensor& Tensor::resize_(const Dims& shape, Where where) {
  const int64_t count = checked_numel("resize_", shape);
  const Layout row_major = Layout::contiguous(shape);
  const int64_t capacity = storage_->size_bytes / itemsize(dtype_);
  // An empty view's offset may lie outside the storage.
  const int64_t offset = std::clamp<int64_t>(layout_.offset(), 0, capacity);
  const int64_t kept = capacity - offset;
  if (count <= kept) {
    layout_ = Layout(shape, row_major.strides(), offset);
    return *this;
  }
  RESTRIDE_CHECK(storage_->kind != runtime::Storage::Kind::kWrapped,
                 "resize_: shape {} needs {} elements and there are {}; memory that restride did "
                 "not allocate cannot grow",
                 to_string(shape), count, kept);
  const runtime::CallScope scope(where);
  const Tensor grown = empty({count}, dtype_, device(), is_pinned());
  copy(grown.slice(0, 0, kept), with(Layout({kept}, {1}, offset)));
  // The caller cannot do this, because the old block is freed before we return.
  if (runtime::upholds(runtime::Safeguard::kRecordResized)) record_stream(current_stream(device()));
  return *this = grown.with(row_major);
}

}  // namespace restride
