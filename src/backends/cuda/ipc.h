#pragma once

// CUDA IPC, for plain allocations and for virtual memory.

#include <deque>

#include "backends/cuda/gpu.h"
#include "runtime/device/interprocess.h"

namespace restride::cuda {

class CudaIpc final : public runtime::Interprocess {
 public:
  CudaIpc(const Driver& driver, std::deque<Gpu>& gpus) : driver_(driver), gpus_(gpus) {}

  std::optional<runtime::Allocation> find_allocation(int device, const std::byte* address) override;
  bool are_allocated(std::span<const runtime::Allocation> allocations) override;
  runtime::MemoryHandle export_memory(int device, const runtime::Allocation& allocation) override;
  std::shared_ptr<runtime::Storage> import_memory(
      int device, std::span<const int64_t> sizes_bytes,
      FunctionRef<runtime::MemoryHandle()> next) override;

  bool is_idle(int device, runtime::Queue& queue) override;
  std::unique_ptr<runtime::InterprocessEvent> make_event(int device) override;
  std::unique_ptr<runtime::InterprocessEvent> open_event(int device,
                                                         const std::string& handle) override;

  std::shared_ptr<void> register_flags(int device, std::span<std::byte> pages) override;
  void set_flag(runtime::Queue& queue, runtime::StreamFlag& flag) override;
  void take_flag(runtime::Queue& queue, runtime::StreamFlag& flag) override;
  void copy(runtime::Queue& queue, std::byte* to, const std::byte* from,
            int64_t size_bytes) override;

 private:
  Gpu& gpu_of(int device) const { return gpus_[device % gpus_.size()]; }
  void* on_device(runtime::StreamFlag& flag) const;

  const Driver& driver_;
  std::deque<Gpu>& gpus_;
};

}  // namespace restride::cuda
