#pragma once

// Shares devices' memory and events between the processes of one host, as CUDA IPC does.

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/system/descriptor.h"
#include "runtime/device/backend.h"

namespace restride::runtime {

/// What the driver allocated at once. A library's tensors lie within these.
struct Allocation {
  /// No other allocation of the process has it, not even a later one at the same address.
  uint64_t id = 0;
  std::byte* data = nullptr;
  int64_t size_bytes = 0;
  /// It is virtual memory, as in PyTorch's expandable segments. A tensor may go on in the next.
  bool is_page = false;
};

/// What another process needs to open an allocation. That of a page is a file.
struct MemoryHandle {
  std::string bytes{};
  Descriptor file{};
};

/// An event that other processes can open. Each record replaces the one before.
class InterprocessEvent {
 public:
  virtual ~InterprocessEvent() = default;
  virtual std::string handle() const = 0;
  virtual void record(Queue& queue) = 0;
  virtual bool query() = 0;
};

/// A word in shared host memory, through which the queues of two processes wait for each other.
/// Unlike a wait for an event, that may be enqueued before its signal is.
struct StreamFlag {
  std::atomic<uint32_t> is_set;
  /// The host sets it to let every wait pass.
  std::atomic<uint32_t> is_broken;
};

/// Failures are DeviceErrors. Thread-safe.
class Interprocess {
 public:
  /// Nothing if the memory at that address cannot be shared.
  virtual std::optional<Allocation> find_allocation(int device, const std::byte* address) = 0;
  /// Whether none of them has been freed.
  virtual bool are_allocated(std::span<const Allocation> allocations) = 0;
  virtual MemoryHandle export_memory(int device, const Allocation& allocation) = 0;
  /// Maps one allocation, or pages side by side, for `device`. `next` gives their handles in turn.
  virtual std::shared_ptr<Storage> import_memory(int device, std::span<const int64_t> sizes_bytes,
                                                 FunctionRef<MemoryHandle()> next) = 0;

  /// Unlike an event, asking this does not take a shared device from the process that is using it.
  virtual bool is_idle(int device, Queue& queue) = 0;
  virtual std::unique_ptr<InterprocessEvent> make_event(int device) = 0;
  virtual std::unique_ptr<InterprocessEvent> open_event(int device, const std::string& handle) = 0;

  /// Lets queues use the flags in these pages, while the result lives.
  virtual std::shared_ptr<void> register_flags(int device, std::span<std::byte> pages) = 0;
  // These three run within Backend::call_on, and load no kernel.
  virtual void set_flag(Queue& queue, StreamFlag& flag) = 0;
  /// The queue waits until it is set, and clears it.
  virtual void take_flag(Queue& queue, StreamFlag& flag) = 0;
  virtual void copy(Queue& queue, std::byte* to, const std::byte* from, int64_t size_bytes) = 0;

 protected:
  ~Interprocess() = default;
};

}  // namespace restride::runtime
