#include "binding/runtime/interop/torch/torch_framework.h"

#include "binding/runtime/arguments.h"
#include "restride/runtime/stream.h"

namespace restride::python {

namespace {

using nb::literals::operator""_a;

bool has_strides(const dlpack::View& view, const Tensor& tensor) {
  for (int d = 0; d < tensor.ndim(); ++d) {
    if (tensor.shape()[d] > 1 && view.strides[d] != tensor.strides()[d]) return false;
  }
  return true;
}

}  // namespace

nb::object TorchFramework::module_for(Device device) const {
  return module_.attr(to_python(to_string(device.type)));
}

uintptr_t TorchFramework::current_stream(Device device) const {
  if (device.type == DeviceType::kXpu) {
    const AcquireGil acquired;
    return nb::cast<uintptr_t>(
        module_for(device).attr("current_stream")(device.index).attr("sycl_queue"));
  }
  void* stream = nullptr;
  // It needs the GIL only to report an error, and then takes it.
  if (api_.current_stream(dlpack::kCuda, device.index, &stream) != 0) {
    const AcquireGil acquired;
    throw nb::python_error();
  }
  return reinterpret_cast<uintptr_t>(stream);
}

Tensor TorchFramework::empty(const Dims& shape, DType dtype, Device device) const {
  return empty_strided(Layout::contiguous(shape), dtype, device);
}

Tensor TorchFramework::empty_strided(const Layout& layout, DType dtype, Device device) const {
  const AcquireGil acquired;
  nb::handle& allocate = allocators_[{dtype, device.type, device.index}];
  if (!allocate) {
    allocate =
        nb::module_::import_("functools")
            .attr("partial")(module_.attr("empty_strided"),
                             "dtype"_a = module_.attr(to_python(to_string(dtype))),
                             "device"_a = module_.attr("device")(to_python(to_string(device))))
            .release();
  }
  nb::object object;
  dlpack::View view{};
  try {
    object = allocate(to_tuple(layout.shape()), to_tuple(layout.strides()));
  } catch (const nb::python_error& error) {
    if (!error.matches(module_.attr("OutOfMemoryError"))) throw;
    throw MemoryError(nb::str(error.value()).c_str());
  }
  if (api_.borrow(object.ptr(), &view) != 0) throw nb::python_error();
  Tensor result =
      Tensor::wrap(view.data, layout.shape(), dtype,
                   {.strides = layout.strides(), .owner = hold(object), .device = device});
  result.storage()->kind = runtime::Storage::Kind::kFramework;
  result.storage()->framework = this;
  return result;
}

bool TorchFramework::defer_reuse(nb::handle tensor, Device device) const {
  if (!record_stream_) {
    // The other allocators complain of memory that is not theirs.
    const bool is_native =
        device.type == DeviceType::kXpu ||
        module_for(device).attr("get_allocator_backend")().equal(nb::str("native"));
    record_stream_ =
        (is_native ? nb::getattr(module_.attr("Tensor"), "record_stream") : nb::none()).release();
  }
  if (record_stream_.is_none()) return false;
  nb::handle& stream = streams_[{device.index, current_stream(device)}];
  if (!stream) stream = module_for(device).attr("current_stream")(device.index).release();
  record_stream_(tensor, stream);
  return true;
}

nb::object TorchFramework::hand_over(const Tensor& tensor) const {
  const runtime::Storage& storage = *tensor.storage();
  if (storage.framework != this) {
    module_for(storage.device).attr("init")();
    const ReleaseGil released;
    const Stream theirs = get_stream_from_external(current_stream(storage.device), storage.device);
    if (const Stream ours = runtime::working_stream(tensor); ours != theirs)
      theirs.wait_stream(ours);
    tensor.record_stream(theirs);
    return {};
  }
  auto* const object = static_cast<PyObject*>(storage.owner.get());
  dlpack::View view{};
  if (storage.kind != runtime::Storage::Kind::kFramework || storage.foreign != nullptr ||
      object == nullptr)
    return {};
  if (api_.borrow(object, &view) != 0) throw nb::python_error();
  const bool is_whole =
      view.data == tensor.data_ptr() && view.dtype.bits == 8 * itemsize(tensor.dtype()) &&
      std::ranges::equal(std::span(view.shape, view.ndim), tensor.shape()) &&
      (view.strides == nullptr ? tensor.is_contiguous() : has_strides(view, tensor));
  return is_whole ? nb::borrow(object) : nb::object();
}

}  // namespace restride::python
