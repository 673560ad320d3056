#include "binding/runtime/interop/interop.h"

#include <algorithm>
#include <atomic>

#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/cupy_arrays.h"
#include "binding/runtime/interop/dlpack.h"
#include "binding/runtime/interop/numpy_arrays.h"
#include "binding/runtime/interop/torch/torch_tensors.h"
#include "runtime/interop/framework.h"

namespace restride::python {
namespace {

bool is_ours(nb::handle object) {
  static const nb::handle kType = nb::type<Tensor>();
  return object.type().is(kType) && nb::inst_ready(object);
}

class MemoryInPlace final : public runtime::ForeignMemory {
 public:
  MemoryInPlace(std::shared_ptr<runtime::Storage> storage, std::shared_ptr<void> guard)
      : storage_(std::move(storage)), guard_(std::move(guard)) {}

  bool is_intact() const override { return is_guarded_ || storage_->is_intact(); }
  bool is_abandoned() const override { return storage_->is_abandoned(); }
  void record_stream(uintptr_t handle) const override { storage_->foreign->record_stream(handle); }
  std::shared_ptr<void> keep_in_place() const override {
    const AcquireGil acquired;
    return is_guarded_ ? guard_ : storage_->foreign->keep_in_place();
  }
  /// With the GIL.
  void let_go() const {
    is_guarded_ = false;
    guard_.reset();
  }

 private:
  std::shared_ptr<runtime::Storage> storage_;
  mutable std::shared_ptr<void> guard_;
  mutable std::atomic<bool> is_guarded_ = true;
};

Keep keep_for(Use use) {
  if (use == Use::kKeep) return Keep::kWatched;
  // A device may still be using it after the call, also one that Ctrl-C has cut short.
  return runtime::Runtime::has_devices() ? Keep::kHeld : Keep::kNothing;
}

Tensor view_tensor(std::string_view op, nb::handle object, Use use, Keep keep) {
  if (is_ours(object)) {
    const Tensor& tensor = *nb::inst_ptr<Tensor>(object);
    runtime::check_intact(op, *tensor.storage());
    return tensor;
  }
  if (is_numpy(object)) return from_numpy(op, object, keep);
  if (is_torch(object)) return from_torch(op, object, use, keep);
  if (is_cupy(object)) return from_cupy(op, object);
  RESTRIDE_CHECK(
      !is_traced(object),
      "fuse: {} is not supported on a traced value here; it needs a tensor that has values", op);
  if (nb::hasattr(object.type(), "_stands_for_an_array")) {
    fail<NeedsRecording>(
        "fuse: {} is not supported on a traced value here; it needs a tensor that has values", op);
  }
  if (!is_tensor(object)) {
    wrong_type(op, "a tensor", object,
               "an rs.Tensor, a NumPy array, a PyTorch tensor or a DLPack producer");
  }
  return from_dlpack_producer(op, object);
}

}  // namespace

Origin::Origin(nb::handle tensor) {
  if (is_ours(tensor)) return;
  if (is_numpy(tensor)) {
    kind_ = Kind::kNumpy;
  } else if (is_torch(tensor)) {
    kind_ = Kind::kTorch;
  } else if (is_cupy(tensor) || nb::hasattr(tensor, "__array_namespace__")) {
    kind_ = Kind::kOther;
    const nb::object library =
        is_cupy(tensor) ? nb::borrow(loaded_module("cupy")) : tensor.attr("__array_namespace__")();
    from_dlpack_ = library.attr("from_dlpack");
    type_ = device_of(tensor).value_or(Device()).type;
  }
}

nb::object Origin::give(const Tensor& tensor) const {
  if (!can_take(tensor.device())) return nb::cast(tensor, nb::rv_policy::copy);
  runtime::check_intact("a view", *tensor.storage());
  if (kind_ == Kind::kNumpy) return to_numpy(in_place("a view", tensor));
  if (kind_ == Kind::kTorch) {
    // PyTorch has no negative strides.
    const bool is_flipped =
        std::ranges::any_of(tensor.strides(), [](int64_t stride) { return stride < 0; });
    return to_torch(is_flipped ? without_gil([&] { return tensor.clone(); }) : tensor);
  }
  return from_dlpack_(nb::cast(tensor, nb::rv_policy::copy));
}

bool Origin::can_take(Device device) const {
  if (kind_ == Kind::kRestride) return false;
  if (device == Device()) return type_ == DeviceType::kCpu;
  return (kind_ == Kind::kTorch ? torch_has(device.type) : type_ == device.type) &&
         runtime::hardware_device(device) == device;
}

Tensor to_tensor(std::string_view op, nb::handle object, Use use) {
  return view_tensor(op, object, use, keep_for(use));
}

Tensor to_held_tensor(std::string_view op, nb::handle object, Use use, bool is_held) {
  return is_held ? in_place(op, view_tensor(op, object, use, Keep::kWatched))
                 : to_tensor(op, object, use);
}

Tensor in_place(std::string_view op, const Tensor& tensor) {
  const std::shared_ptr<runtime::Storage>& storage = tensor.storage();
  runtime::check_intact(op, *storage);
  std::shared_ptr<void> guard =
      storage->foreign != nullptr ? storage->foreign->keep_in_place() : nullptr;
  if (!guard) return tensor;
  const auto memory = std::make_shared<MemoryInPlace>(storage, std::move(guard));
  auto guarded = std::make_shared<runtime::Storage>(*storage);
  guarded->owner = memory;
  guarded->foreign = memory.get();
  return {std::move(guarded), tensor.layout(), tensor.dtype()};
}

void let_go(std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    const auto* memory = dynamic_cast<const MemoryInPlace*>(tensor.storage()->foreign);
    if (memory != nullptr) memory->let_go();
  }
}

std::vector<Tensor> to_tensors(std::string_view op, const nb::tuple& objects, Use use) {
  std::vector<Tensor> tensors;
  tensors.reserve(objects.size());
  while (tensors.size() < objects.size()) {
    const nb::handle object = objects[tensors.size()];
    tensors.push_back(to_tensor(op, object, use));
    if (use == Use::kRead && is_torch(object)) append_alike(op, objects, keep_for(use), tensors);
  }
  return tensors;
}

bool is_tensor(nb::handle object) { return nb::hasattr(object, "__dlpack__"); }

nb::tuple to_tensor_items(std::string_view op, std::string_view what, nb::handle values) {
  if (PyList_Check(values.ptr()) == 0 && PyTuple_Check(values.ptr()) == 0 &&
      (is_traced(values) || is_tensor(values))) {
    wrong_type(op, what, values, "a list of tensors");
  }
  return to_items(op, what, values);
}

Tensor expose_to_host(std::string_view op, const Tensor& tensor) {
  runtime::check_intact(op, *tensor.storage());
  if (tensor.device() == Device() && !runtime::Runtime::has_devices()) return tensor;
  const ReleaseGil released;
  if (tensor.device() == Device()) {
    runtime::announce_host_access(LaunchOptions{.reads = {tensor}, .name = std::string(op)});
    return tensor;
  }
  Tensor copy = tensor.to(Device());
  copy.storage()->read_only = true;
  return copy;
}

}  // namespace restride::python
