#include "runtime/exec/async_work.h"

#include <algorithm>

#include "runtime/device/runtime.h"
#include "runtime/exec/safeguard.h"
#include "runtime/interop/framework.h"

namespace restride::runtime {
namespace {

/// The same memory with nothing that would take an op to the framework's stream or allocator.
Tensor without_framework(const Tensor& tensor) {
  if (tensor.storage()->framework == nullptr) return tensor;
  Storage storage = *tensor.storage();
  storage.kind = Storage::Kind::kFramework;
  storage.owner = tensor.storage();
  storage.framework = nullptr;
  storage.foreign = nullptr;
  return {std::make_shared<Storage>(std::move(storage)), tensor.layout(), tensor.dtype()};
}

}  // namespace

AsyncWork::AsyncWork(std::vector<Tensor> tensors) : held_(std::move(tensors)) {
  Device device = held_[0].device();
  runtime_ = Runtime::of(device);
  for (const Tensor& tensor : held_) {
    const Framework* const framework = tensor.storage()->framework;
    if (std::ranges::any_of(stand_ins_, [&](const Tensor& known) {
          return known.storage()->framework == framework;
        })) {
      continue;
    }
    stand_ins_.emplace_back(
        std::make_shared<Storage>(Storage{.device = device, .framework = framework}),
        Layout::contiguous({0}), DType::kUInt8);
  }
  const FrameworkStreams streams(*runtime_, pointers_to(stand_ins_));
  Queue& queue = runtime_->current_stream(device.index)->queue;
  origin_ = &queue;
  began_ = queue.record(/*timed=*/false);
}

AsyncWork::~AsyncWork() {
  try {
    hold_until_done();
  } catch (const std::exception&) {
    return;  // a device that refuses an event runs nothing more
  }
}

void AsyncWork::hold_until_done() {
  if (!held_.empty() && stream_ && runtime_->is_asynchronous() && runtime_->is_usable() &&
      upholds(Safeguard::kHoldUnjoined)) {
    runtime_->executor().hold_until_done(stream_->state()->queue, held_);
  }
}

void AsyncWork::enqueue(const Stream& stream, FunctionRef<void(std::span<const Tensor>)> work) {
  std::vector<Tensor> views;
  views.reserve(held_.size());
  for (const Tensor& tensor : held_) views.push_back(without_framework(tensor));
  const StreamGuard on(stream);
  stream_ = stream;
  Queue& queue = stream.state()->queue;
  if (upholds(Safeguard::kWaitForCaller)) queue.wait(*began_);
  work(views);
  done_ = queue.record(/*timed=*/false);
  if (!upholds(Safeguard::kHoldUntilJoined)) held_.clear();
}

bool AsyncWork::query() {
  return !runtime_->is_usable() || (!done_->is_captured() && done_->query());
}

void AsyncWork::join() {
  // A simulation that has ended has run all of its work.
  if (runtime_->is_usable()) {
    FrameworkStreams streams(*runtime_, pointers_to(stand_ins_));
    Queue& queue = runtime_->current_stream(stream_->device().index)->queue;
    if (upholds(Safeguard::kJoinAsyncWork)) queue.wait(*done_);
    streams.join();
    if (&queue != origin_) hold_until_done();
  }
  held_.clear();
}

}  // namespace restride::runtime
