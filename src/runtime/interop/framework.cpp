#include "runtime/interop/framework.h"

#include <algorithm>

#include "core/check.h"
#include "runtime/device/runtime.h"
#include "runtime/exec/safeguard.h"

namespace restride::runtime {
namespace {

StreamState* stream_of(Runtime& runtime, const Framework* framework, int device) {
  if (framework == nullptr) return runtime.current_stream(device);
  return &runtime.external_stream(device, framework->current_stream({runtime.type(), device}));
}

}  // namespace

Device hardware_device(Device device) {
  const std::shared_ptr<Runtime> runtime = Runtime::of(device);
  return {device.type, runtime->backend().hardware_device(device.index)};
}

Tensor new_result(std::string_view op, const Dims& shape, DType dtype, Device device,
                  const Tensor& like) {
  try {
    const Framework* const framework = like.storage()->framework;
    if (framework == nullptr || device.type != like.device().type)
      return empty(shape, dtype, device);
    Runtime::of(device);
    return hardware_device(device) == device ? framework->empty(shape, dtype, device)
                                             : empty(shape, dtype, device);
  } catch (...) {
    rethrow_naming(op);
  }
}

Tensor Framework::empty_strided(const Layout& layout, DType dtype, Device device) const {
  return empty({layout.numel() > 0 ? layout.max_offset() + 1 : 0}, dtype, device)
      .as_strided(layout.shape(), layout.strides());
}

Tensor new_strided_result(std::string_view op, const Layout& layout, DType dtype,
                          const Tensor& like) {
  if (layout.strides() == Layout::contiguous(layout.shape()).strides())
    return new_result(op, layout.shape(), dtype, like.device(), like);
  try {
    const Framework* const framework = like.storage()->framework;
    return framework != nullptr
               ? framework->empty_strided(layout, dtype, like.device())
               : empty_strided(layout.shape(), layout.strides(), dtype, like.device());
  } catch (...) {
    rethrow_naming(op);
  }
}

Stream working_stream(const Tensor& tensor) {
  Device device = tensor.device();
  const std::shared_ptr<Runtime> runtime = Runtime::of(device);
  return runtime->share(*stream_of(*runtime, tensor.storage()->framework, device.index));
}

Tensor take_over(const Tensor& tensor) {
  const std::shared_ptr<Storage>& original = tensor.storage();
  if (original->framework == nullptr) return tensor;
  const Stream own = current_stream(tensor.device());
  if (const Stream theirs = working_stream(tensor); theirs != own) own.wait_stream(theirs);
  Storage storage = *original;
  storage.kind = Storage::Kind::kWrapped;
  storage.owner = original;
  storage.framework = nullptr;
  return {std::make_shared<Storage>(std::move(storage)), tensor.layout(), tensor.dtype()};
}

FrameworkStreams::FrameworkStreams(Runtime& runtime, std::span<const Tensor* const> tensors)
    : runtime_(runtime) {
  if (std::ranges::none_of(tensors,
                           [](const Tensor* t) { return t->storage()->framework != nullptr; })) {
    return;
  }
  std::vector<std::pair<int, const Framework*>> users;
  for (const Tensor* tensor : tensors) {
    const Storage& storage = *tensor->storage();
    const std::pair user(storage.device.index, storage.framework);
    if (storage.device != Device() && std::ranges::count(users, user) == 0) users.push_back(user);
  }
  std::ranges::stable_partition(users, [](const auto& user) { return user.second != nullptr; });
  for (const auto& [device, framework] : users) {
    StreamState* const stream = stream_of(runtime, framework, device);
    const auto swap = std::ranges::find(swaps_, device, &Swap::device);
    if (swap == swaps_.end()) {
      swaps_.push_back({device, runtime.current_stream(device), stream, {}});
    } else if (stream != swap->used && !swap->used->queue.is_capturing()) {
      // A graph's replays come in the order that its user gives them.
      swap->others.push_back(stream);
      if (upholds(Safeguard::kWaitForOwnStream)) {
        swap->used->queue.wait(*stream->queue.record(/*timed=*/false));
      }
    }
  }
  for (const Swap& swap : swaps_) runtime.current_stream(swap.device) = swap.used;
}

FrameworkStreams::~FrameworkStreams() {
  for (const Swap& swap : swaps_) runtime_.current_stream(swap.device) = swap.own;
}

void FrameworkStreams::join() {
  for (const Swap& swap : swaps_) {
    for (StreamState* other : swap.others) {
      if (upholds(Safeguard::kJoinOwnStream)) {
        other->queue.wait(*swap.used->queue.record(/*timed=*/false));
      }
    }
  }
}

}  // namespace restride::runtime
