#include "restride/runtime/tensor.h"

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/shape.h"
#include "restride/runtime/stream.h"
#include "runtime/device/runtime.h"
#include "runtime/memory/pinned.h"
#include "runtime/memory/storage.h"

namespace restride {

void runtime::check_intact(std::string_view op, const runtime::Storage& storage) {
  RESTRIDE_CHECK(storage.is_intact(),
                 "{}: a tensor views another library's memory, which has been resized or moved "
                 "since; view it again",
                 op);
}

void runtime::fail_lost_result(std::string_view op) {
  fail(
      "{}: a tensor was resized or moved while the call was under way, so it lacks the result; "
      "wait for the call first",
      op);
}

Tensor Tensor::wrap(void* data, const Dims& shape, DType dtype, WrapOptions options) {
  const uint64_t runtime_id =
      options.device == Device() ? 0 : runtime::Runtime::of(options.device)->id();
  Layout layout = options.strides ? Layout(shape, *options.strides) : Layout::contiguous(shape);
  auto storage =
      std::make_shared<runtime::Storage>(runtime::Storage{.data = static_cast<std::byte*>(data),
                                                          .device = options.device,
                                                          .runtime_id = runtime_id,
                                                          .read_only = options.read_only,
                                                          .owner = std::move(options.owner)});
  if (layout.numel() > 0) {
    RESTRIDE_CHECK(data != nullptr, "wrap: a tensor of shape {} has a null address",
                   to_string(shape));
    const int64_t below = -layout.min_offset();
    storage->data -= below * itemsize(dtype);
    storage->size_bytes = (below + layout.max_offset() + 1) * itemsize(dtype);
    if (below > 0) layout = Layout(shape, layout.strides(), below);
  }
  return {std::move(storage), layout, dtype};
}

Device Tensor::device() const { return storage_->device; }

bool Tensor::read_only() const { return storage_->read_only; }

bool Tensor::is_pinned() const { return restride::runtime::is_pinned(*storage_); }

void Tensor::record_stream(const Stream& stream) const {
  const runtime::Runtime& runtime = stream.state()->runtime.checked("record_stream");
  if (device().type == DeviceType::kCpu) return;
  RESTRIDE_CHECK(
      device().type == stream.device().type,
      "record_stream: the tensor is on {} and the stream on {}; they need one device type",
      to_string(device()), to_string(stream.device()));
  runtime.check_owns("record_stream", *storage_);
  runtime::CachingAllocator::record_stream(*storage_, stream.state()->queue);
}

void* Tensor::data_ptr() const {
  // An empty view's offset may lie outside the storage.
  return storage_->data + (numel() > 0 ? layout_.offset() * itemsize(dtype_) : 0);
}

Tensor Tensor::view(const Dims& shape) const {
  const std::optional<Layout> layout = layout_.reshape(shape);
  if (!layout) {
    fail("view: shape {} with strides {} cannot become {} without a copy; use reshape",
         to_string(layout_.shape()), to_string(strides()), to_string(shape));
  }
  return with(*layout);
}

Tensor Tensor::as_strided(const Dims& shape, const Dims& strides,
                          std::optional<int64_t> offset) const {
  const Layout layout(shape, strides, offset.value_or(layout_.offset()));
  const int64_t capacity = storage_->size_bytes / itemsize(dtype_);
  RESTRIDE_CHECK(
      layout.numel() == 0 || (layout.min_offset() >= 0 && layout.max_offset() < capacity),
      "as_strided: shape {} with strides {} reaches elements {} to {}, but the storage "
      "has {}",
      to_string(shape), to_string(strides), layout.min_offset(), layout.max_offset(), capacity);
  return with(layout);
}

Tensor empty(const Dims& shape, DType dtype, Device device, bool pinned) {
  const int64_t size_bytes = checked_numel("empty", shape) * itemsize(dtype);
  RESTRIDE_CHECK(!pinned || device == Device(),
                 "empty: the device is {}; only cpu memory is pinned", to_string(device));
  const Layout layout = Layout::contiguous(shape);
  if (pinned) return {runtime::allocate_pinned(size_bytes), layout, dtype};
  if (device == Device()) return {runtime::Runtime::cpu().allocate(0, size_bytes), layout, dtype};
  const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
  return {runtime->allocate(device.index, size_bytes), layout, dtype};
}

Tensor empty_strided(const Dims& shape, const Dims& strides, DType dtype, Device device,
                     bool pinned) {
  checked_numel("empty_strided", shape);
  RESTRIDE_CHECK(strides.size() == shape.size(),
                 "empty_strided: got strides {} for shape {}; give one per dimension",
                 to_string(strides), to_string(shape));
  const Layout layout(shape, strides);
  const int64_t below = layout.numel() > 0 ? -layout.min_offset() : 0;
  const int64_t span = layout.numel() > 0 ? below + layout.max_offset() + 1 : 0;
  return {empty({span}, dtype, device, pinned).storage(), Layout(shape, strides, below), dtype};
}

Tensor view_as_real(const Tensor& x) {
  return {x.storage(), layout_as_real(x.layout(), x.dtype()), real_dtype(x.dtype())};
}

Tensor view_as_complex(const Tensor& x) {
  RESTRIDE_CHECK(x.dtype() == DType::kFloat32 || x.dtype() == DType::kFloat64,
                 "view_as_complex: the dtype is {}; it must be float32 or float64",
                 to_string(x.dtype()));
  Dims shape = x.shape();
  Dims strides = x.strides();
  bool paired = x.ndim() > 0 && shape.back() == 2 &&
                (x.numel() == 0 || (strides.back() == 1 && x.layout().offset() % 2 == 0));
  for (int d = 0; d + 1 < x.ndim(); ++d) {
    paired &= strides[d] % 2 == 0 || shape[d] == 1 || x.numel() == 0;
    strides[d] /= 2;
  }
  RESTRIDE_CHECK(paired,
                 "view_as_complex: got shape {}, strides {} and offset {}; the last dimension must "
                 "have size 2 and stride 1, and the other strides and the offset must be even",
                 to_string(x.shape()), to_string(x.strides()), x.layout().offset());
  shape.pop_back();
  strides.pop_back();
  return {x.storage(), Layout(shape, strides, x.layout().offset() / 2),
          x.dtype() == DType::kFloat32 ? DType::kComplex64 : DType::kComplex128};
}

}  // namespace restride
