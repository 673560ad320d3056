#include "binding/runtime/interop/torch/torch_memory.h"

#include <algorithm>
#include <set>

#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/torch/torch_fields.h"
#include "binding/runtime/interop/torch/torch_storage.h"
#include "core/system/process_wide.h"
#include "core/system/shared_library.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

/// From PyTorch's stable C interface, which needs no GIL. Its handle of a tensor is the address of
/// a pointer to the tensor's implementation.
struct StableAbi {
  StableAbi() {
    const SharedLibrary library("libtorch_cpu.so", RTLD_NOLOAD);
    library.find(data, "aoti_torch_get_data_ptr");
    library.find(storage_bytes, "aoti_torch_get_storage_size");
    library.find(storage_offset, "aoti_torch_get_storage_offset");
  }

  int32_t (*data)(void* const*, void**) = nullptr;
  int32_t (*storage_bytes)(void* const*, int64_t*) = nullptr;
  int32_t (*storage_offset)(void* const*, int64_t*) = nullptr;
};

const StableAbi& abi() {
  return process_wide([] { return StableAbi(); });
}

nb::handle held(const std::shared_ptr<void>& object) {
  return static_cast<PyObject*>(object.get());
}

class TorchMemory final : public runtime::ForeignMemory {
 public:
  /// `alias` shares the storage, and no one else can reach it to give it another.
  TorchMemory(const nb::object& alias, const Tensor& view)
      : alias_(hold(alias)),
        implementation_(implementation_of(alias)),
        data_(view.data_ptr()),
        device_(view.device()) {
    abi().storage_bytes(&implementation_, &storage_bytes_);
  }

  bool is_intact() const override {
    int64_t bytes = 0;
    void* data = nullptr;
    return abi().storage_bytes(&implementation_, &bytes) == 0 && bytes >= storage_bytes_ &&
           abi().data(&implementation_, &data) == 0 && data == data_;
  }

  void record_stream(uintptr_t handle) const override {
    const AcquireGil acquired;
    if (streams_.contains(handle)) return;  // the allocator remembers it
    const nb::object module = loaded_module("torch").attr(to_python(to_string(device_.type)));
    const nb::object stream = handle == 0
                                  ? module.attr("default_stream")(device_.index)
                                  : module.attr("get_stream_from_external")(handle, device_.index);
    // cudaMallocAsync's allocator warns of a record that PyTorch's own order makes needless.
    if (device_.type == DeviceType::kCuda &&
        !module.attr("get_allocator_backend")().equal(nb::str("native")) &&
        stream.equal(module.attr("current_stream")(device_.index))) {
      return;
    }
    streams_.insert(handle);
    try {
      held(alias_).attr("record_stream")(stream);
    } catch (const nb::python_error& error) {
      // Some allocators complain of memory that is not theirs, and so not theirs to reuse.
      if (!error.matches(PyExc_RuntimeError)) throw;
    }
  }

  std::shared_ptr<void> keep_in_place() const override {
    const AcquireGil acquired;
    return device_ == Device() ? keep_host_memory(storage()) : forbid_resize(storage());
  }

  nb::object view(const Tensor& tensor) const {
    const nb::object theirs = storage();
    const int64_t offset_bytes =
        reinterpret_cast<int64_t>(tensor.data_ptr()) - nb::cast<int64_t>(theirs.attr("data_ptr")());
    const nb::object dtype = loaded_module("torch").attr(to_python(to_string(tensor.dtype())));
    return held(alias_)
        .attr("new_empty")(0, "dtype"_a = dtype)
        .attr("set_")(theirs, offset_bytes / itemsize(tensor.dtype()), to_tuple(tensor.shape()),
                      to_tuple(tensor.strides()));
  }

 private:
  nb::object storage() const { return held(alias_).attr("untyped_storage")(); }

  std::shared_ptr<void> alias_;
  void* implementation_;
  void* data_;
  Device device_;
  int64_t storage_bytes_ = 0;
  mutable std::set<uintptr_t> streams_;  // the GIL guards it
};

}  // namespace

void* address_of(nb::handle object) {
  void* const implementation = implementation_of(object);
  void* data = nullptr;
  return abi().data(&implementation, &data) == 0 ? data : nullptr;
}

void check_within_storage(std::string_view op, nb::handle object, const Tensor& view) {
  if (view.numel() == 0) return;
  void* const implementation = implementation_of(object);
  int64_t bytes = 0;
  int64_t offset = 0;
  abi().storage_bytes(&implementation, &bytes);
  abi().storage_offset(&implementation, &offset);
  const int64_t needed =
      (offset + view.layout().max_offset() - view.layout().offset() + 1) * itemsize(view.dtype());
  RESTRIDE_CHECK(needed <= bytes,
                 "{}: a tensor of shape {} needs {} bytes of its storage, which has been resized "
                 "to {}",
                 op, to_string(view.shape()), needed, bytes);
}

void watch_torch_memory(nb::handle object, const Tensor& view) {
  if (view.numel() == 0) return;
  const auto memory = std::make_shared<TorchMemory>(object.attr("data"), view);
  view.storage()->foreign = memory.get();
  view.storage()->owner = memory;
}

nb::object as_torch_view(const Tensor& tensor) {
  const auto* const memory = dynamic_cast<const TorchMemory*>(tensor.storage()->foreign);
  return memory != nullptr && tensor.numel() > 0 ? memory->view(tensor) : nb::object();
}

}  // namespace restride::python
