#pragma once

// All that the backend needs of SYCL. A module that icpx has built provides it, so the library
// itself needs no SYCL. Failures throw a std::exception, and every call is thread-safe.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backends/gpu/formulas/micro_ops.h"
#include "restride/runtime/device.h"

namespace restride::tasks {
struct Task;
}  // namespace restride::tasks

namespace restride::xpu {

struct RootDevice {
  DeviceProperties properties;
  bool is_gpu = false;
  /// Its place among all of SYCL's devices, which is its id in DLPack.
  int global_number = 0;
  int64_t local_memory_bytes = 0;
};

/// A point in a queue.
class Marker {
 public:
  virtual ~Marker() = default;
  virtual bool has_passed() = 0;
  virtual void wait() = 0;
  /// By the device's clock. It is timed, and has passed.
  virtual uint64_t nanoseconds() const = 0;
};

struct MoveLaunch {
  gpu::FixedKernel kernel;
  /// In the device's memory.
  const std::byte* table = nullptr;
  uint32_t blocks = 0;
  uint32_t shared_bytes = 0;
};

/// An in-order queue in the platform's default context.
class NativeQueue {
 public:
  virtual ~NativeQueue() = default;
  /// Points to its sycl::queue.
  virtual uintptr_t handle() const = 0;
  virtual std::shared_ptr<Marker> copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void move(const MoveLaunch& launch) = 0;
  /// The task has findings.
  virtual void run(const tasks::Task& task) = 0;
  virtual void call(std::function<void()> function) = 0;
  virtual std::shared_ptr<Marker> mark(bool timed) = 0;
  virtual void wait_for(const Marker& marker) = 0;
  /// Blocks the host. The CPU device lets this thread help, which waiting for a marker does not.
  virtual void finish() = 0;
};

/// Root devices of one SYCL platform. They are named by their place in `devices`.
class Platform {
 public:
  virtual ~Platform() = default;
  virtual std::string name() const = 0;
  virtual const std::vector<RootDevice>& devices() const = 0;
  /// Lets `device` use the memory of `peer`, if it can.
  virtual bool enable_peer_access(int device, int peer) = 0;

  /// These two give null if there is no memory left.
  virtual void* allocate(int device, int64_t bytes) = 0;
  virtual void* allocate_on_host(int64_t bytes) = 0;
  /// Does not wait for work that uses it.
  virtual void free(void* memory) noexcept = 0;
  /// Whether it is host memory that the devices reach.
  virtual bool is_on_host(const void* address) const = 0;

  /// A lower priority runs sooner.
  virtual std::unique_ptr<NativeQueue> make_queue(int device, int priority) = 0;
  /// Null unless `handle` points to an in-order sycl::queue of the device, in the default context.
  virtual std::unique_ptr<NativeQueue> wrap_queue(int device, uintptr_t handle) = 0;
};

/// The module's one function. It takes Intel's GPUs, or else the CPU device, and gives a new
/// Platform. `on_error` hears of work that failed after it had been enqueued.
using OpenPlatform = Platform*(bool wants_cpu, const std::function<void(const char*)>& on_error);
inline constexpr const char* kOpenPlatformName = "restride_open_sycl";

}  // namespace restride::xpu
