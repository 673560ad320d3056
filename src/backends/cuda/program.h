#pragma once

// A plan as the CUDA backend launches it.

#include "backends/cuda/compiling/kernel_store.h"
#include "backends/cuda/table_pool.h"
#include "backends/gpu/launch_table.h"
#include "backends/gpu/recent.h"

namespace restride::cuda {

/// What a launch needs of its GPU.
struct LaunchSite {
  Gpu& gpu;
  KernelStore& kernels;
  TablePool& tables;
};

/// A plan, with the schedules and tables that its latest addresses needed. Thread-safe.
class CudaProgram final : public gpu::TableProgram {
 public:
  using TableProgram::TableProgram;

  std::string describe() const override;

  /// One kernel launch. The context is current.
  void launch(LaunchSite site, Handle stream, std::span<std::byte* const> addresses) const;

  /// Compiles and loads the kernel for these addresses.
  void load(LaunchSite site, std::span<std::byte* const> addresses) const {
    prepare(site, addresses);
  }

 private:
  struct Prepared {
    gpu::Placing placing;
    const Gpu* gpu = nullptr;
    gpu::LaunchTable launch_table;
    Handle function = nullptr;
  };
  struct Bound {
    std::vector<std::byte*> addresses;
    std::shared_ptr<const Prepared> prepared;
    std::shared_ptr<TablePool::Table> table;
  };

  std::shared_ptr<const Prepared> prepare(LaunchSite site,
                                          std::span<std::byte* const> addresses) const;

  mutable gpu::Recent<Prepared> prepared_;
  mutable gpu::Recent<Bound> bound_;
};

}  // namespace restride::cuda
