#include "runtime/exec/schedule_run.h"

#include <algorithm>
#include <map>

#include "core/check.h"
#include "runtime/device/runtime.h"
#include "runtime/exec/safeguard.h"
#include "runtime/memory/pinned.h"

namespace restride::runtime {

void run_on_host(const Launch& launch) {
  announce_host_access(launch);
  Runtime::cpu().default_stream(0).queue.launch(launch);
}

WithScratch::WithScratch(Runtime& runtime, std::span<const Tensor* const> tensors,
                         std::span<const plan::ScratchBuffer> scratch)
    : tensors_(tensors.begin(), tensors.end()) {
  scratch_.reserve(scratch.size());
  for (const auto [place, size_bytes] : scratch) {
    tensors_.push_back(&scratch_.emplace_back(plan::is_host(place)
                                                  ? allocate_staging(runtime, size_bytes)
                                                  : runtime.allocate(place, size_bytes),
                                              Layout::contiguous({size_bytes}), DType::kUInt8));
  }
  addresses_.reserve(tensors_.size());
  for (const Tensor* tensor : tensors_) {
    addresses_.push_back(static_cast<std::byte*>(tensor->data_ptr()));
  }
}

Tensor WithScratch::bytes(const plan::ByteRange& range) const {
  const Tensor& whole = *tensors_[range.begin.buffer];
  const int64_t first = whole.layout().offset() * itemsize(whole.dtype());
  return {whole.storage(), Layout({range.size_bytes}, {1}, first + range.begin.offset_bytes),
          DType::kUInt8};
}

ScheduleRun::ScheduleRun(Runtime& runtime, const ScheduleLaunch& launch)
    : runtime_(runtime),
      op_(launch.op),
      schedule_(launch.schedule),
      transport_(launch.transport),
      buffers_(runtime, launch.tensors, schedule_.scratch),
      done_(schedule_.steps.size()) {
  refuse_capture();
  enqueue_steps();
  for (size_t i = 0; i < done_.size(); ++i) {
    for (const StepWaits::Touch touch : schedule_.waits[i].joined_by) {
      if (upholds(touch.writes ? Safeguard::kJoinOutputs : Safeguard::kJoinInputs)) {
        current(touch.device).wait(*done_[i]);
      }
    }
  }
}

Queue& ScheduleRun::current(int device) const { return runtime_.current_stream(device)->queue; }

/// A replay would leave out the host's share, and streams that are not part of the capture.
void ScheduleRun::refuse_capture() const {
  if (!runtime_.backend().is_discrete()) return;
  std::vector<int> devices;
  bool needs_host = false;
  for (const plan::Step& step : schedule_.steps) {
    needs_host = needs_host || plan::is_host(step.runs_on);
    if (!plan::is_host(step.runs_on)) devices.push_back(step.runs_on);
  }
  for (const StepWaits& waits : schedule_.waits) {
    for (const StepWaits::Touch touch : waits.joined_by) devices.push_back(touch.device);
  }
  std::ranges::sort(devices);
  devices.erase(std::ranges::unique(devices).begin(), devices.end());
  if (devices.size() == 1 && !needs_host) return;
  const int64_t capturing =
      std::ranges::count_if(devices, [&](int device) { return current(device).is_capturing(); });
  if (capturing > 0 && needs_host) {
    fail<DeviceError>("{}: a graph cannot capture a transfer of pageable memory; pin the tensor",
                      op_);
  }
  if (capturing > 0 && capturing < std::ssize(devices)) {
    fail<DeviceError>(
        "{}: it uses {} devices, and only {} of their current streams are being captured", op_,
        devices.size(), capturing);
  }
}

void ScheduleRun::enqueue_steps() {
  // Once a transfer is waiting for its peers, waiting for the device could wait for them too.
  for (const plan::Step& step : schedule_.steps) {
    const auto* const run = std::get_if<plan::RunPlan>(&step.action);
    if (transport_ != nullptr && run != nullptr) current(step.runs_on).prepare(launch_of(*run));
  }
  // All are recorded first, so that no step waits for another that it does not need.
  std::map<int, std::shared_ptr<NativeEvent>> began;
  for (const StepWaits& waits : schedule_.waits) {
    for (const StepWaits::Touch touch : waits.waits_for) {
      std::shared_ptr<NativeEvent>& event = began[touch.device];
      if (!event) event = current(touch.device).record(/*timed=*/false);
    }
  }
  for (size_t i = 0; i < done_.size(); ++i) {
    const plan::Step& step = schedule_.steps[i];
    if (plan::is_host(step.runs_on)) {
      if (step.after.empty()) run_on_host(launch_of(std::get<plan::RunPlan>(step.action)));
      continue;
    }
    Queue& queue = runtime_.link_of(*runtime_.current_stream(step.runs_on), step.link);
    for (const StepWaits::Touch touch : schedule_.waits[i].waits_for) {
      if (upholds(touch.writes ? Safeguard::kWaitForOutputs : Safeguard::kWaitForInputs)) {
        queue.wait(*began[touch.device]);
      }
    }
    for (const size_t earlier : step.after) {
      if (upholds(Safeguard::kWaitForHops)) queue.wait(*done_[earlier]);
    }
    std::visit([&](const auto& action) { enqueue(action, queue); }, step.action);
    if (schedule_.waits[i].is_awaited) done_[i] = queue.record(/*timed=*/false);
  }
}

Launch ScheduleRun::launch_of(const plan::RunPlan& run) const {
  return buffers_.launch(op_, schedule_.plans[run.plan]);
}

void ScheduleRun::enqueue(const plan::RunPlan& run, Queue& queue) {
  runtime_.executor().enqueue_on(queue, launch_of(run));
}

void ScheduleRun::enqueue(const plan::Transfer& transfer, Queue& queue) {
  std::vector<Tensor> used;
  const auto resolve = [&](const std::vector<plan::Message>& messages) {
    std::vector<DeviceTransport::Buffer> buffers;
    buffers.reserve(messages.size());
    for (const auto& [peer, range] : messages) {
      buffers.push_back({peer, used.emplace_back(buffers_.bytes(range))});
    }
    return buffers;
  };
  const std::vector<DeviceTransport::Buffer> sends = resolve(transfer.sends);
  const std::vector<DeviceTransport::Buffer> receives = resolve(transfer.receives);
  if (used.empty()) return;
  transport_->transfer(op_, sends, receives, queue);
  runtime_.executor().retain_used(queue, used);
}

void ScheduleRun::enqueue(const plan::NativeCollective& call, Queue& queue) {
  const std::array used = {buffers_.bytes(call.input), buffers_.bytes(call.output)};
  transport_->run(op_, call, used[0], used[1], queue);
  runtime_.executor().retain_used(queue, used);
}

void ScheduleRun::finish(bool blocks) {
  bool has_waited = false;
  const auto wait_for = [&](size_t step) {
    done_[step]->synchronize();
    has_waited = true;
  };
  for (size_t i = 0; i < done_.size(); ++i) {
    const plan::Step& step = schedule_.steps[i];
    if (!plan::is_host(step.runs_on)) {
      if (blocks && schedule_.waits[i].uses_callers_host_memory && upholds(Safeguard::kBlockHost)) {
        wait_for(i);
      }
    } else if (!step.after.empty()) {
      if (upholds(Safeguard::kWaitForDownloads)) std::ranges::for_each(step.after, wait_for);
      run_on_host(launch_of(std::get<plan::RunPlan>(step.action)));
    }
  }
  if (has_waited) runtime_.after_wait();
}

}  // namespace restride::runtime
