#pragma once

#include <list>
#include <mutex>

#include "backends/cuda/kernel_store.h"
#include "backends/cuda/table_pool.h"
#include "backends/gpu/schedule.h"

namespace restride::cuda {

/// What a launch needs of its GPU.
struct LaunchSite {
  Gpu& gpu;
  KernelStore& kernels;
  TablePool& tables;
};

/// A plan, with the schedules and tables that its latest addresses needed. Thread-safe.
class CudaProgram final : public Program {
 public:
  /// `plan` outlives it.
  CudaProgram(const Plan& plan, const gpu::Options& options) : plan_(plan), options_(options) {}

  /// For aligned buffers.
  std::string describe() const override;
  int64_t size_bytes() const override;

  /// One kernel launch. The context is current.
  void launch(LaunchSite site, Handle stream, std::span<std::byte* const> addresses) const;

 private:
  struct Prepared {
    gpu::Placing placing;
    const Gpu* gpu = nullptr;
    gpu::Schedule schedule;
    Handle function = nullptr;
  };
  struct Bound {
    std::vector<std::byte*> addresses;
    std::shared_ptr<const Prepared> prepared;
    std::shared_ptr<TablePool::Table> table;
  };

  std::shared_ptr<const Prepared> prepare(LaunchSite site,
                                          std::span<std::byte* const> addresses) const;

  const Plan& plan_;
  gpu::Options options_;
  mutable std::mutex mutex_;
  /// Newest first.
  mutable std::list<std::shared_ptr<const Prepared>> prepared_;
  mutable std::list<std::shared_ptr<const Bound>> bound_;
};

}  // namespace restride::cuda
