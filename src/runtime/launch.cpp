// The executor's ordering: what it enqueues where, with which waits, and what it keeps alive.

#include <algorithm>
#include <map>

#include "core/check.h"
#include "runtime/pinned.h"
#include "runtime/runtime.h"
#include "runtime/safeguard.h"

namespace restride {
namespace {

/// A launch's buffers followed by scratch memory. Device memory comes from the current streams, and
/// may be freed while work is pending because those streams have joined all of it by then.
class WithScratch {
 public:
  WithScratch(Runtime& runtime, std::span<const Tensor* const> tensors,
              std::span<std::byte* const> addresses, std::span<const ScratchBuffer> scratch)
      : tensors_(tensors.begin(), tensors.end()), addresses_(addresses.begin(), addresses.end()) {
    scratch_.reserve(scratch.size());
    for (const auto [place, size_bytes] : scratch) {
      const Tensor& tensor = scratch_.emplace_back(
          is_host(place) ? allocate_staging(size_bytes) : runtime.allocate(place, size_bytes),
          Layout::contiguous({size_bytes}), DType::kUInt8);
      tensors_.push_back(&tensor);
      addresses_.push_back(tensor.storage()->data);
    }
  }

  Launch launch(std::string_view op, const std::shared_ptr<const CompiledPlan>& compiled) const {
    return {op, compiled, tensors_, addresses_};
  }

 private:
  std::vector<Tensor> scratch_;
  std::vector<const Tensor*> tensors_;
  std::vector<std::byte*> addresses_;
};

void add_if_unordered(const Tensor& tensor, std::vector<std::shared_ptr<Storage>>& storages) {
  if (tensor.storage()->kind != Storage::Kind::kStreamOrdered) storages.push_back(tensor.storage());
}

void run_on_host(Runtime& cpu, const Launch& launch) {
  announce_host_access(launch);
  cpu.default_stream(0).queue.launch(launch);
}

}  // namespace

void Executor::run(const BoundPlan& bound) {
  if (bound.scratch.empty()) {
    for (const std::shared_ptr<const CompiledPlan>& phase : bound.phases) {
      enqueue({bound.op, phase, bound.pointers, bound.addresses}, bound.non_blocking);
    }
    return;
  }
  const WithScratch buffers(runtime_, bound.pointers, bound.addresses, bound.scratch);
  for (const std::shared_ptr<const CompiledPlan>& phase : bound.phases) {
    enqueue(buffers.launch(bound.op, phase), bound.non_blocking);
  }
}

void Executor::enqueue(const Launch& launch, bool non_blocking) {
  if (!runtime_.is_asynchronous()) {
    run_on_host(runtime_, launch);
  } else if (!launch.compiled->program) {
    enqueue_steps(launch, non_blocking);
  } else if (!launch.compiled->uses.empty()) {
    enqueue_on(runtime_.current_stream(launch.tensors.front()->device().index)->queue, launch);
  }
}

void Executor::enqueue_steps(const Launch& launch, bool non_blocking) {
  const std::vector<Step>& steps = launch.compiled->steps;
  const WithScratch buffers(runtime_, launch.tensors, launch.addresses, launch.compiled->scratch);
  const auto current = [&](int device) -> Queue& { return runtime_.current_stream(device)->queue; };

  // All are recorded first, so that no step waits for another that it does not need.
  std::map<int, std::shared_ptr<NativeEvent>> began;
  for (const Step& step : steps) {
    for (const Step::Touch touch : step.waits_for) {
      std::shared_ptr<NativeEvent>& event = began[touch.device];
      if (!event) event = current(touch.device).record(/*timed=*/false);
    }
  }

  std::vector<std::shared_ptr<NativeEvent>> done(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    const Step& step = steps[i];
    if (is_host(step.runs_on)) {
      run_on_host(Runtime::cpu(), buffers.launch(launch.op, step.compiled));
      continue;
    }
    Queue& queue = runtime_.link_of(*runtime_.current_stream(step.runs_on), step.link);
    for (const Step::Touch touch : step.waits_for) {
      if (upholds(touch.writes ? Safeguard::kWaitForOutputs : Safeguard::kWaitForInputs)) {
        queue.wait(*began[touch.device]);
      }
    }
    for (const size_t earlier : step.after) {
      if (upholds(Safeguard::kWaitForHops)) queue.wait(*done[earlier]);
    }
    enqueue_on(queue, buffers.launch(launch.op, step.compiled));
    done[i] = queue.record(/*timed=*/false);
  }

  for (size_t i = 0; i < steps.size(); ++i) {
    for (const Step::Touch touch : steps[i].joined_by) {
      if (upholds(touch.writes ? Safeguard::kJoinOutputs : Safeguard::kJoinInputs)) {
        current(touch.device).wait(*done[i]);
      }
    }
  }

  if (non_blocking || !upholds(Safeguard::kBlockHost)) return;
  bool waited = false;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (!done[i] || !steps[i].uses_callers_host_memory) continue;
    done[i]->synchronize();
    waited = true;
  }
  if (waited) release_finished();
}

void Executor::enqueue_on(Queue& queue, const Launch& launch) {
  std::vector<std::shared_ptr<Storage>> storages;
  for (const BufferUse use : launch.compiled->uses) {
    add_if_unordered(*launch.tensors[use.buffer], storages);
  }
  queue.launch(launch);
  retain(queue, std::move(storages));
}

void Executor::call(StreamState& stream, StreamFunction function, const LaunchOptions& options) {
  const Device own{runtime_.type(), stream.spec.device};
  std::vector<std::shared_ptr<Storage>> storages;
  for (const std::vector<Tensor>* tensors : {&options.reads, &options.writes}) {
    for (const Tensor& tensor : *tensors) {
      RESTRIDE_CHECK(tensor.device() == Device() || tensor.device().type == own.type,
                     "launch: a tensor is on {} and the stream on {}; it must be on the cpu or a "
                     "device of the stream's type",
                     to_string(tensor.device()), to_string(own));
      RESTRIDE_CHECK(tensors == &options.reads || !tensor.read_only(),
                     "launch: tensor {} of writes is read-only", &tensor - tensors->data());
      if (tensor.device() != Device()) runtime_.check_owns("launch", *tensor.storage());
      add_if_unordered(tensor, storages);
    }
  }
  if (!runtime_.is_asynchronous()) announce_host_access(options);
  stream.queue.call(std::move(function), options);
  if (runtime_.is_asynchronous()) retain(stream.queue, std::move(storages));
}

// Released memory is destroyed after the lock is dropped, because that runs its owner's code.

void Executor::retain(Queue& queue, std::vector<std::shared_ptr<Storage>> storages) {
  if (storages.empty() || !upholds(Safeguard::kRetain)) return;
  InFlight added{queue.record(/*timed=*/false), std::move(storages)};
  std::list<InFlight> finished;
  const std::scoped_lock lock(in_flight_mutex_);
  while (!in_flight_.empty() && in_flight_.front().done->poll()) {
    finished.splice(finished.end(), in_flight_, in_flight_.begin());
  }
  in_flight_.push_back(std::move(added));
}

void Executor::release_finished() {
  if (!runtime_.is_asynchronous()) return;
  std::list<InFlight> finished;
  const std::scoped_lock lock(in_flight_mutex_);
  for (auto entry = in_flight_.begin(); entry != in_flight_.end();) {
    const auto candidate = entry++;
    if (candidate->done->poll()) finished.splice(finished.end(), in_flight_, candidate);
  }
}

void Executor::release_all() {
  std::list<InFlight> all;
  const std::scoped_lock lock(in_flight_mutex_);
  all.swap(in_flight_);
}

}  // namespace restride
