#include "runtime/routed_run.h"

#include <algorithm>
#include <map>

#include "core/check.h"
#include "runtime/pinned.h"
#include "runtime/runtime.h"
#include "runtime/safeguard.h"

namespace restride {

void run_on_host(const Launch& launch) {
  announce_host_access(launch);
  Runtime::cpu().default_stream(0).queue.launch(launch);
}

WithScratch::WithScratch(Runtime& runtime, std::span<const Tensor* const> tensors,
                         std::span<std::byte* const> addresses,
                         std::span<const ScratchBuffer> scratch)
    : tensors_(tensors.begin(), tensors.end()), addresses_(addresses.begin(), addresses.end()) {
  scratch_.reserve(scratch.size());
  for (const auto [place, size_bytes] : scratch) {
    const Tensor& tensor =
        scratch_.emplace_back(is_host(place) ? allocate_staging(runtime, size_bytes)
                                             : runtime.allocate(place, size_bytes),
                              Layout::contiguous({size_bytes}), DType::kUInt8);
    tensors_.push_back(&tensor);
    addresses_.push_back(tensor.storage()->data);
  }
}

RoutedRun::RoutedRun(Runtime& runtime, const Launch& launch)
    : runtime_(runtime),
      op_(launch.op),
      steps_(launch.compiled->steps),
      buffers_(runtime, launch.tensors, launch.addresses, launch.compiled->scratch),
      done_(steps_.size()) {
  refuse_capture();
  enqueue_steps();
  for (size_t i = 0; i < steps_.size(); ++i) {
    for (const Step::Touch touch : steps_[i].joined_by) {
      if (upholds(touch.writes ? Safeguard::kJoinOutputs : Safeguard::kJoinInputs)) {
        current(touch.device).wait(*done_[i]);
      }
    }
  }
}

Queue& RoutedRun::current(int device) const { return runtime_.current_stream(device)->queue; }

/// A replay would leave out the host's share, and streams that are not part of the capture.
void RoutedRun::refuse_capture() const {
  if (!runtime_.backend().is_discrete()) return;
  std::vector<int> devices;
  bool needs_host = false;
  for (const Step& step : steps_) {
    needs_host = needs_host || is_host(step.runs_on);
    if (!is_host(step.runs_on)) devices.push_back(step.runs_on);
    for (const Step::Touch touch : step.joined_by) devices.push_back(touch.device);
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

void RoutedRun::enqueue_steps() {
  // All are recorded first, so that no step waits for another that it does not need.
  std::map<int, std::shared_ptr<NativeEvent>> began;
  for (const Step& step : steps_) {
    for (const Step::Touch touch : step.waits_for) {
      std::shared_ptr<NativeEvent>& event = began[touch.device];
      if (!event) event = current(touch.device).record(/*timed=*/false);
    }
  }
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    if (is_host(step.runs_on)) {
      if (step.after.empty()) run_on_host(buffers_.launch(op_, step.compiled));
      continue;
    }
    Queue& queue = runtime_.link_of(*runtime_.current_stream(step.runs_on), step.link);
    for (const Step::Touch touch : step.waits_for) {
      if (upholds(touch.writes ? Safeguard::kWaitForOutputs : Safeguard::kWaitForInputs)) {
        queue.wait(*began[touch.device]);
      }
    }
    for (const size_t earlier : step.after) {
      if (upholds(Safeguard::kWaitForHops)) queue.wait(*done_[earlier]);
    }
    runtime_.executor().enqueue_on(queue, buffers_.launch(op_, step.compiled));
    done_[i] = queue.record(/*timed=*/false);
  }
}

void RoutedRun::finish(bool blocks) {
  bool has_waited = false;
  const auto wait_for = [&](size_t step) {
    done_[step]->synchronize();
    has_waited = true;
  };
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    if (!is_host(step.runs_on)) {
      if (blocks && step.uses_callers_host_memory && upholds(Safeguard::kBlockHost)) wait_for(i);
    } else if (!step.after.empty()) {
      if (upholds(Safeguard::kWaitForDownloads)) std::ranges::for_each(step.after, wait_for);
      run_on_host(buffers_.launch(op_, step.compiled));
    }
  }
  if (has_waited) runtime_.after_wait();
}

}  // namespace restride
