#pragma once

#include <vector>

#include "runtime/backend.h"

namespace restride {

class Runtime;

/// Runs a launch that the CPU backend compiled, and returns when it is done.
void run_on_host(const Launch& launch);

/// A launch's buffers followed by scratch memory. Device memory comes from the current streams, and
/// may be freed while work is pending because those streams have joined all of it by then.
class WithScratch {
 public:
  WithScratch(Runtime& runtime, std::span<const Tensor* const> tensors,
              std::span<std::byte* const> addresses, std::span<const ScratchBuffer> scratch);

  Launch launch(std::string_view op, const std::shared_ptr<const CompiledPlan>& compiled) const {
    return {op, compiled, tensors_, addresses_};
  }

 private:
  std::vector<Tensor> scratch_;
  std::vector<const Tensor*> tensors_;
  std::vector<std::byte*> addresses_;
};

/// One run of a plan that has steps. The launch's memory outlives it.
class RoutedRun {
 public:
  /// Does all that needs no wait by the host.
  RoutedRun(Runtime& runtime, const Launch& launch);

  /// Unpacks what was downloaded for pageable memory. If `blocks`, it also waits until the devices
  /// are done with the caller's host memory.
  void finish(bool blocks);

 private:
  Queue& current(int device) const;
  void refuse_capture() const;
  void enqueue_steps();

  Runtime& runtime_;
  std::string_view op_;
  const std::vector<Step>& steps_;
  WithScratch buffers_;
  std::vector<std::shared_ptr<NativeEvent>> done_;
};

}  // namespace restride
