#include "binding/runtime/interop/dlpack.h"

#include <array>

#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/interop.h"
#include "binding/runtime/interop/sim_blocks.h"
#include "core/arithmetic.h"
#include "core/numbers/dtype_traits.h"
#include "restride/runtime/stream.h"
#include "runtime/interop/framework.h"

namespace restride::python {
namespace {

DType dtype_of(std::string_view op, dlpack::DataType type) {
  for (const DTypeTraits& row : kDTypes) {
    if (row.dlpack_code == type.code && 8 * row.itemsize == type.bits && type.lanes == 1) {
      return row.dtype;
    }
  }
  fail("{}: the tensor's dtype (DLPack code {}, {} bits, {} lanes) is not supported", op, type.code,
       type.bits, type.lanes);
}

template <class Managed>
std::shared_ptr<void> owner_of(Managed* managed) {
  return {managed, [](Managed* m) {
            if (m->deleter != nullptr && Py_IsInitialized() != 0) m->deleter(m);
          }};
}

/// Marks the capsule as used, which makes its content ours to delete.
template <class Managed>
Managed* consume(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::kCapsule) == 0) return nullptr;
  void* managed = PyCapsule_GetPointer(capsule.ptr(), Managed::kCapsule);
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedCapsule);
  return static_cast<Managed*>(managed);
}

/// CUDA's null stream is 1 in DLPack, which forbids 0.
constexpr uintptr_t kLegacyStream = 1;

bool is_cuda(int32_t type) { return type == dlpack::kCuda || type == dlpack::kCudaManaged; }

int32_t type_of(Device device) {
  if (device.type == DeviceType::kCuda) return dlpack::kCuda;
  if (device.type == DeviceType::kXpu) return dlpack::kOneApi;
  return device == Device() ? dlpack::kCpu : dlpack::kExtension;
}

int32_t id_of(Device device) {
  if (device.type != DeviceType::kCuda && device.type != DeviceType::kXpu) return device.index;
  return runtime::Runtime::of(device)->backend().exchange_number(device.index);
}

Device xpu_with_id(int32_t id) {
  Device device{DeviceType::kXpu, 0};
  const int count = runtime::Runtime::of(device)->backend().device_count();
  for (; device.index < count; ++device.index) {
    if (id_of(device) == id) return device;
  }
  fail<DeviceError>("a tensor is on SYCL's device {}, which is none of restride's xpu devices", id);
}

template <class Managed>
struct Shared {
  Managed managed;
  Tensor tensor;
  std::shared_ptr<void> listing{};

  static void release(Managed* self) { delete static_cast<Shared*>(self->context); }
};

/// Makes the consumer's stream wait for the current one. None is the default stream, and -1 none.
void order_for_consumer(const Tensor& tensor, nb::handle stream) {
  if (stream.equal(nb::int_(-1))) return;
  const Device device = tensor.device();
  if (device == Device()) {
    RESTRIDE_CHECK(stream.is_none(), "__dlpack__: stream is {}; a cpu tensor takes None",
                   nb::repr(stream).c_str());
    return;
  }
  // SYCL has no default queue that libraries share.
  if (device.type == DeviceType::kXpu && stream.is_none()) {
    return without_gil([&] { runtime::working_stream(tensor).synchronize(); });
  }
  const bool is_dpctl = nb::hasattr(stream, "addressof_ref");
  const uintptr_t handle =
      stream.is_none() ? 0
                       : to_int("__dlpack__", "stream",
                                is_dpctl ? stream.attr("addressof_ref")() : nb::borrow(stream));
  const bool is_default =
      stream.is_none() || (device.type == DeviceType::kCuda && handle == kLegacyStream);
  const ReleaseGil released;
  const Stream consumer = is_default ? default_stream(runtime::hardware_device(device))
                                     : get_stream_from_external(handle, device);
  const Stream producer = runtime::working_stream(tensor);
  if (consumer != producer) consumer.wait_stream(producer);
}

template <class Managed>
Managed* share(const Tensor& tensor) {
  auto* shared = new Shared<Managed>{{}, tensor};
  if (tensor.device().type == DeviceType::kSim) shared->listing = list_block(tensor.storage());
  shared->managed.context = shared;
  shared->managed.deleter = Shared<Managed>::release;
  // The offset is folded into the address, because consumers have been known to ignore it.
  shared->managed.view = {.data = tensor.numel() > 0 ? tensor.data_ptr() : nullptr,
                          .device_type = type_of(tensor.device()),
                          .device_id = id_of(tensor.device()),
                          .ndim = tensor.ndim(),
                          .dtype = {traits_of(tensor.dtype()).dlpack_code,
                                    static_cast<uint8_t>(8 * itemsize(tensor.dtype())), 1},
                          .shape = const_cast<int64_t*>(shared->tensor.shape().begin()),
                          .strides = const_cast<int64_t*>(shared->tensor.strides().begin()),
                          .byte_offset = 0};
  return &shared->managed;
}

template <class Managed>
nb::object to_capsule(Managed* managed) {
  PyObject* capsule = PyCapsule_New(managed, Managed::kCapsule, [](PyObject* self) {
    const nb::error_scope keep_pending_error;
    if (auto* unused = consume<Managed>(self)) unused->deleter(unused);
  });
  if (capsule == nullptr) managed->deleter(managed);
  return own(capsule);
}

}  // namespace

std::optional<Device> device_of(nb::handle producer) {
  if (!nb::hasattr(producer, "__dlpack_device__")) return std::nullopt;
  const nb::object place = producer.attr("__dlpack_device__")();
  const auto type = nb::cast<int32_t>(nb::int_(nb::object(place[0])));
  if (is_cuda(type)) return Device{DeviceType::kCuda, nb::cast<int>(place[1])};
  if (type == dlpack::kOneApi) return xpu_with_id(nb::cast<int>(place[1]));
  if (type != dlpack::kExtension || !runtime::Runtime::find(DeviceType::kSim)) return std::nullopt;
  return Device{DeviceType::kSim, nb::cast<int>(place[1])};
}

Device gpu_of(const dlpack::View& view) {
  return is_cuda(view.device_type) ? Device{DeviceType::kCuda, view.device_id}
                                   : xpu_with_id(view.device_id);
}

Tensor from_dlpack_view(std::string_view op, const dlpack::View& view, WrapOptions options) {
  const bool is_simulated =
      view.device_type == dlpack::kExtension &&
      (view.data == nullptr ? runtime::Runtime::find(DeviceType::kSim) != nullptr
                            : find_block(view.data) != nullptr);
  if (is_cuda(view.device_type) || view.device_type == dlpack::kOneApi) {
    options.device = gpu_of(view);
  } else if (!is_simulated && view.device_type != dlpack::kCpu &&
             view.device_type != dlpack::kCudaHost) {
    fail<DeviceError>(
        "{}: the tensor is on a device (DLPack type {}); this build has no backend for it", op,
        view.device_type);
  }
  RESTRIDE_CHECK(0 <= view.ndim && view.ndim <= kMaxDims,
                 "{}: the tensor has {} dimensions; the limit is {}", op, view.ndim, kMaxDims);
  const DType dtype = dtype_of(op, view.dtype);
  if (view.strides != nullptr) {
    // CuPy divides a negative stride in bytes as if it were unsigned; multiplying undoes that.
    for (int64_t& stride : options.strides.emplace(std::span(view.strides, view.ndim))) {
      if (!is_cuda(view.device_type) || stride <= kMaxElements) continue;
      stride =
          static_cast<int64_t>(static_cast<uint64_t>(stride) * itemsize(dtype)) / itemsize(dtype);
    }
  }
  void* data =
      view.data == nullptr ? nullptr : static_cast<std::byte*>(view.data) + view.byte_offset;
  const Dims shape(std::span(view.shape, view.ndim));
  if (!is_simulated) return Tensor::wrap(data, shape, dtype, std::move(options));
  const Layout layout =
      options.strides ? Layout(shape, *options.strides) : Layout::contiguous(shape);
  return view_of_block(op, data, layout, dtype, view.device_id);
}

Tensor from_dlpack_tensor(std::string_view op, dlpack::Versioned* managed) {
  std::shared_ptr<void> owner = owner_of(managed);
  RESTRIDE_CHECK(managed->version.major == dlpack::kVersion.major,
                 "{}: the tensor uses DLPack {}.x; only 1.x and older are supported", op,
                 managed->version.major);
  return from_dlpack_view(
      op, managed->view,
      {.owner = std::move(owner), .read_only = (managed->flags & dlpack::kReadOnlyFlag) != 0});
}

Tensor from_dlpack_producer(std::string_view op, nb::handle producer, bool waits) {
  nb::dict arguments;
  const std::optional<Device> device = device_of(producer);
  if (device && device->type == DeviceType::kXpu) {
    // There is no standard way to name our queue to the producer, so the host waits for its own.
    if (waits && nb::hasattr(producer, "sycl_queue")) producer.attr("sycl_queue").attr("wait")();
  } else if (!waits) {
    arguments["stream"] = -1;
  } else if (device) {
    arguments["stream"] = std::max(current_stream(device).native_handle(), kLegacyStream);
  }
  nb::object capsule;
  try {
    capsule = producer.attr("__dlpack__")(
        nb::arg("max_version") = nb::make_tuple(dlpack::kVersion.major, dlpack::kVersion.minor),
        **arguments);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    capsule = producer.attr("__dlpack__")(**arguments);
  }
  if (auto* managed = consume<dlpack::Versioned>(capsule)) return from_dlpack_tensor(op, managed);
  auto* legacy = consume<dlpack::Legacy>(capsule);
  if (legacy == nullptr)
    wrong_type(op, "the result of __dlpack__", capsule, "an unused DLPack capsule");
  return from_dlpack_view(op, legacy->view, {.owner = owner_of(legacy)});
}

dlpack::Versioned* to_dlpack_tensor(const Tensor& tensor) {
  auto* managed = share<dlpack::Versioned>(tensor);
  managed->version = dlpack::kVersion;
  managed->flags = tensor.read_only() ? dlpack::kReadOnlyFlag : 0;
  return managed;
}

nb::tuple to_dlpack_device(Device device) { return nb::make_tuple(type_of(device), id_of(device)); }

nb::object to_dlpack_capsule(const Tensor& tensor, nb::handle stream, nb::handle max_version,
                             nb::handle device, std::optional<bool> copy) {
  const bool moves =
      !device.is_none() && !nb::tuple(device).equal(to_dlpack_device(tensor.device()));
  if (moves && (copy == false || !nb::tuple(device).equal(to_dlpack_device(Device())))) {
    throw nb::buffer_error(fmt::format("__dlpack__: cannot export a {} tensor to device {}{}",
                                       to_string(tensor.device()), nb::repr(device).c_str(),
                                       copy == false ? " without a copy" : "")
                               .c_str());
  }
  const bool copies = moves || copy.value_or(false);
  Tensor exported = tensor;
  if (copies) {
    const ReleaseGil released(exported.numel());
    exported = moves ? exported.to(Device()) : exported.clone();
  } else {
    exported = in_place("__dlpack__", exported);
    if (exported.device() == Device()) expose_to_host("__dlpack__", exported);
  }
  order_for_consumer(exported, stream);
  if (!max_version.is_none() && nb::cast<int>(max_version[0]) >= 1) {
    dlpack::Versioned* managed = to_dlpack_tensor(exported);
    if (copies) managed->flags |= dlpack::kCopiedFlag;
    return to_capsule(managed);
  }
  if (exported.read_only()) {
    throw nb::buffer_error(
        "__dlpack__: the tensor is read-only, which only DLPack 1.0 can say; pass max_version");
  }
  return to_capsule(share<dlpack::Legacy>(exported));
}

}  // namespace restride::python
