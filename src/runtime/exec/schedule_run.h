#pragma once

// Enqueues a compiled schedule: its steps on their streams, with the waits between them.

#include <vector>

#include "runtime/exec/device_transport.h"

namespace restride::runtime {

class Runtime;

/// Runs a launch that the CPU backend compiled, and returns when it is done.
void run_on_host(const Launch& launch);

/// A launch's buffers followed by scratch memory. Device memory comes from the current streams, and
/// may be freed while work is pending because those streams have joined all of it by then.
class WithScratch {
 public:
  WithScratch(Runtime& runtime, std::span<const Tensor* const> tensors,
              std::span<const plan::ScratchBuffer> scratch);

  Launch launch(std::string_view op, const std::shared_ptr<const CompiledPlan>& compiled) const {
    return {op, compiled, tensors_, addresses_};
  }
  /// As contiguous uint8.
  Tensor bytes(const plan::ByteRange& range) const;

 private:
  std::vector<Tensor> scratch_;
  std::vector<const Tensor*> tensors_;
  std::vector<std::byte*> addresses_;
};

struct ScheduleLaunch {
  std::string_view op;
  const CompiledSchedule& schedule;
  std::span<const Tensor* const> tensors;
  /// For a schedule with steps between processes.
  DeviceTransport* transport = nullptr;
};

/// One run of a schedule. The launch's memory outlives it.
class ScheduleRun {
 public:
  /// Does all that needs no wait by the host.
  ScheduleRun(Runtime& runtime, const ScheduleLaunch& launch);

  /// Unpacks what was downloaded for pageable memory. If `blocks`, it also waits until the devices
  /// are done with the caller's host memory.
  void finish(bool blocks);

 private:
  Queue& current(int device) const;
  void refuse_capture() const;
  void enqueue_steps();
  void enqueue(const plan::RunPlan& run, Queue& queue);
  void enqueue(const plan::Transfer& transfer, Queue& queue);
  void enqueue(const plan::NativeCollective& call, Queue& queue);
  Launch launch_of(const plan::RunPlan& run) const;

  Runtime& runtime_;
  std::string_view op_;
  const CompiledSchedule& schedule_;
  DeviceTransport* transport_;
  WithScratch buffers_;
  std::vector<std::shared_ptr<NativeEvent>> done_;
};

}  // namespace restride::runtime
