#pragma once

// A CUDA stream, ours or another library's, as the runtime's Queue.

#include <mutex>
#include <optional>

#include "backends/cuda/program.h"
#include "backends/cuda/task_launcher.h"
#include "backends/gpu/host_call.h"

namespace restride::cuda {

class CudaQueue final : public runtime::Queue {
 public:
  /// Without a `stream`, it makes one when that is first needed.
  CudaQueue(LaunchSite site, TaskLauncher& tasks, gpu::Failures& failures,
            std::optional<Handle> stream, int priority)
      : site_(site), tasks_(tasks), failures_(failures), stream_(stream), priority_(priority) {}

  void launch(const runtime::Launch& launch) override;
  void prepare(const runtime::Launch& launch) override;
  void call(StreamFunction function, const LaunchOptions& options) override;
  void run(const tasks::Task& task, const LaunchOptions& accesses) override;
  std::shared_ptr<runtime::NativeEvent> record(bool timed) override;
  void wait(const runtime::NativeEvent& event) override;
  uintptr_t handle() const override { return reinterpret_cast<uintptr_t>(stream()); }
  bool is_capturing() const override;

 private:
  Handle stream() const;

  LaunchSite site_;
  TaskLauncher& tasks_;
  gpu::Failures& failures_;
  mutable std::mutex mutex_;
  mutable std::optional<Handle> stream_;
  int priority_;
};

}  // namespace restride::cuda
