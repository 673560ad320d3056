#include "binding/runtime/interop/torch/torch_framework.h"

#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/torch/torch_fields.h"
#include "core/system/shared_library.h"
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

nb::object TorchFramework::allocate(const Layout& layout, DType dtype, Device device) const {
  Allocator& allocator = allocators_[{dtype, device.type, device.index}];
  if (!allocator.dtype) {
    allocator = {module_.attr("device")(to_python(to_string(device))).release(),
                 nb::getattr(module_, to_python(to_string(dtype))).release()};
  }
  if (device.type == DeviceType::kCuda && !empty_on_current_) {
    module_for(device).attr("init")();
    const nb::object native = module_.attr("_C");
    current_device_ = nb::getattr(native, "_cuda_getDevice").release();
    empty_on_current_ =
        nb::getattr(native.attr("_dynamo").attr("guards"), "_empty_strided_cuda").release();
  }
  const nb::object shape = to_tuple(layout.shape());
  const nb::object strides = to_tuple(layout.strides());
  if (device.type == DeviceType::kCuda && nb::cast<int>(current_device_()) == device.index)
    return empty_on_current_(shape, strides, allocator.dtype);
  return module_.attr("empty_strided")(shape, strides, "dtype"_a = allocator.dtype,
                                       "device"_a = allocator.device);
}

Tensor TorchFramework::empty_strided(const Layout& layout, DType dtype, Device device) const {
  const AcquireGil acquired;
  nb::object object;
  dlpack::View view{};
  try {
    object = allocate(layout, dtype, device);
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

TorchFramework::StreamRecorder::StreamRecorder(nb::object stream)
    : stream_(stream.release()),
      native_{nb::cast<int8_t>(stream_.attr("device_type")),
              nb::cast<int8_t>(stream_.attr("device_index")),
              nb::cast<int64_t>(stream_.attr("stream_id"))} {
  if (!stream_.attr("device").attr("type").equal(nb::str("cuda"))) return;
  // at::native::record_stream_cuda(at::Tensor&, c10::Stream), which the method ends in after ten
  // times as long. The name changes if those types do.
  record_natively_ = reinterpret_cast<decltype(record_natively_)>(
      SharedLibrary("libtorch_cuda.so", RTLD_NOLOAD)
          .address_of("_ZN2at6native18record_stream_cudaERNS_6TensorEN3c106StreamE"));
}

void TorchFramework::StreamRecorder::record(nb::handle tensor) const {
  void* const implementation = implementation_of(tensor);
  if (record_natively_ != nullptr) return record_natively_(&implementation, native_);
  loaded_module("torch").attr("Tensor").attr("record_stream")(tensor, stream_);
}

const TorchFramework::StreamRecorder* TorchFramework::recorder_for(Device device) const {
  if (!can_record_) {
    // The other allocators complain of memory that is not theirs.
    can_record_ = device.type == DeviceType::kXpu ||
                  module_for(device).attr("get_allocator_backend")().equal(nb::str("native"));
  }
  if (!*can_record_) return nullptr;
  const std::pair key(device.index, current_stream(device));
  auto found = recorders_.find(key);
  if (found == recorders_.end()) {
    found = recorders_.emplace(key, module_for(device).attr("current_stream")(device.index)).first;
  }
  return &found->second;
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
