#pragma once

// Runs the data-dependent kernels of src/tasks on CUDA.

#include <atomic>
#include <mutex>

#include "backends/cuda/compiling/kernel_store.h"
#include "tasks/findings.h"

namespace restride::tasks {
struct Task;
}  // namespace restride::tasks

namespace restride::cuda {

/// Starts tasks on one GPU. What they find wrong they write to pinned memory, where looking for it
/// costs the host nothing. Thread-safe.
class TaskLauncher {
 public:
  TaskLauncher(Gpu& gpu, KernelStore& kernels) : gpu_(gpu), kernels_(kernels) {}

  /// The context is current.
  void launch(const tasks::Task& task, Handle stream);
  bool has_findings() const;
  /// Logs a warning, and throws an error as a DeviceError.
  void report();

 private:
  tasks::Findings* findings();

  Gpu& gpu_;
  KernelStore& kernels_;
  std::mutex mutex_;
  /// Never freed, because graphs may use it.
  std::atomic<tasks::Findings*> findings_{nullptr};
};

}  // namespace restride::cuda
