#include "checkpoint/transfer/device_buffers.h"

#include <bit>

#include "restride/ops/ops.h"
#include "runtime/device/runtime.h"
#include "runtime/interop/framework.h"
#include "runtime/memory/pinned.h"

namespace restride::checkpoint {
namespace {

std::span<std::byte> bytes_of(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), static_cast<size_t>(tensor.nbytes())};
}

bool is_plain_memory(const Tensor& view) {
  // The checker must see a copy, in case a device is still using this host memory.
  return view.device() == Device() && view.is_contiguous() && !runtime::find_observer();
}

}  // namespace

bool is_on_gpu(const Tensor& tensor) {
  return tensor.device() != Device() &&
         runtime::Runtime::find(tensor.device().type)->backend().is_discrete();
}

bool needs_calling_thread(const Tensor& tensor) {
  return tensor.device() != Device() && !is_on_gpu(tensor);
}

void prepare_for_threads(std::vector<Tensor>& tensors) {
  std::vector<Device> waited_for;
  for (Tensor& tensor : tensors) {
    if (!is_on_gpu(tensor)) continue;
    if (std::ranges::count(waited_for, tensor.device()) == 0) {
      runtime::working_stream(tensor).synchronize();
      waited_for.push_back(tensor.device());
    }
    runtime::Storage storage = *tensor.storage();
    storage.kind = runtime::Storage::Kind::kWrapped;
    storage.owner = tensor.storage();
    storage.framework = nullptr;
    storage.foreign = nullptr;
    tensor = {std::make_shared<runtime::Storage>(std::move(storage)), tensor.layout(),
              tensor.dtype()};
  }
}

DeviceBuffers::~DeviceBuffers() {
  try {
    finish();
  } catch (...) {  // NOLINT(bugprone-empty-catch): an earlier error is on its way
  }
}

void DeviceBuffers::run_on_stream(const Tensor& view, FunctionRef<void()> work) {
  const StreamGuard guard(stream_of(view));
  has_other_work_ = true;
  work();
}

void DeviceBuffers::finish() {
  if (std::exchange(has_other_work_, false) && stream_) stream_->synchronize();
  for (Pinned& pinned : pinned_) {
    if (pinned.is_free) std::exchange(pinned.is_free, {})->synchronize();
  }
}

const Stream& DeviceBuffers::stream_of(const Tensor& view) {
  Device device = view.device();
  if (!stream_ || stream_->device() != device) {
    finish();
    stream_ = runtime::Runtime::of(device)->dedicated_stream(device.index);
  }
  return *stream_;
}

Tensor DeviceBuffers::on_host(const Tensor& view) {
  if (!is_on_gpu(view)) {
    return Tensor::wrap(pageable_.first(view.nbytes()).data(), view.shape(), view.dtype());
  }
  std::shared_ptr<runtime::Storage>& memory = pinned_[0].memory;
  if (!memory || memory->size_bytes < view.nbytes()) {
    // Locking pages is slow, so one size serves nearly every slab.
    const auto size = std::bit_ceil(static_cast<uint64_t>(std::max(view.nbytes(), 2 * kMiB)));
    memory = runtime::allocate_staging(*runtime::Runtime::find(view.device().type),
                                       static_cast<int64_t>(size));
  }
  return {memory, Layout::contiguous(view.shape()), view.dtype()};
}

std::span<std::byte> DeviceBuffers::download(const Tensor& view) {
  if (is_plain_memory(view)) return bytes_of(view);
  const Tensor host = on_host(view);
  std::optional<StreamGuard> guard;
  if (is_on_gpu(view)) guard.emplace(stream_of(view));
  copy(host, view);
  return bytes_of(host);
}

std::span<std::byte> DeviceBuffers::reserve(const Tensor& view) {
  if (is_plain_memory(view)) return bytes_of(view);
  if (pinned_[0].is_free) pinned_[0].is_free->synchronize();
  return bytes_of(on_host(view));
}

void DeviceBuffers::upload(const Tensor& view) {
  if (is_plain_memory(view)) return;
  if (!is_on_gpu(view)) return copy(view, on_host(view));
  const StreamGuard guard(stream_of(view));
  copy(view, on_host(view), /*non_blocking=*/true);
  if (!pinned_[0].is_free) pinned_[0].is_free.emplace();
  pinned_[0].is_free->record(stream_);
  std::swap(pinned_[0], pinned_[1]);
}

}  // namespace restride::checkpoint
