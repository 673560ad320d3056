#pragma once

// What a kind of device provides. Backends hold no policy: the Executor decides what runs, in what
// order, and what stays alive meanwhile. Everything here may be called from any thread.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/function_ref.h"
#include "restride/runtime/stream.h"
#include "runtime/exec/compiled_plan.h"
#include "runtime/memory/storage.h"

namespace restride::tasks {
struct Task;
}  // namespace restride::tasks

namespace restride::runtime {

class Interprocess;
class Observer;
struct WeightKernels;

/// A point in a queue.
class NativeEvent {
 public:
  virtual ~NativeEvent() = default;
  /// Whether all work before that point has finished.
  virtual bool query() = 0;
  /// The same for the runtime's housekeeping. It never throws, and the user's program may not
  /// rely on its answer.
  virtual bool poll() { return query(); }
  /// Whether the device has got there, whatever the host may know of that. It never throws.
  virtual bool has_passed() { return poll(); }
  virtual void synchronize() = 0;
  /// Both are timed and complete.
  virtual double milliseconds_to(const NativeEvent& end) const = 0;
  virtual uintptr_t handle() const { return reinterpret_cast<uintptr_t>(this); }
  /// It is part of a graph: `poll` is true only once that can no longer be replayed, and the host
  /// cannot wait for it.
  virtual bool is_captured() const { return false; }
};

/// The spans have an entry per buffer, and are valid only during the call. The memory stays valid
/// until the launch has finished; a backend that needs the program that long holds it itself.
struct Launch {
  std::string_view op;
  const std::shared_ptr<const CompiledPlan>& compiled;
  std::span<const Tensor* const> tensors;
  std::span<std::byte* const> addresses;
};

/// The backend's side of a stream: it runs work in the order given.
class Queue {
 public:
  virtual ~Queue() = default;
  virtual void launch(const Launch& launch) = 0;
  /// Does now what the launch would do that may wait for the device, such as loading a kernel.
  virtual void prepare(const Launch& /*launch*/) {}
  virtual void call(StreamFunction function, const LaunchOptions& options) = 0;
  /// A function that touches no tensor, and waits for other processes. Other streams go on.
  virtual void wait_for_peers(std::string_view op, std::function<void()> wait) {
    call([wait = std::move(wait)](auto, auto) { wait(); }, {.name = std::string(op)});
  }
  /// `accesses` has the tensors that the task points into.
  virtual void run(const tasks::Task& task, const LaunchOptions& accesses) = 0;
  virtual std::shared_ptr<NativeEvent> record(bool timed) = 0;
  /// For an event of the same backend.
  virtual void wait(const NativeEvent& event) = 0;
  virtual uintptr_t handle() const { return reinterpret_cast<uintptr_t>(this); }
  /// Whether its work is being recorded into a graph rather than run.
  virtual bool is_capturing() const { return false; }
};

struct QueueSpec {
  int device = 0;
  int priority = 0;
  /// That of the stream which it is, or for which it carries a part of a hop.
  int64_t stream_id = 0;
  int link = 0;
  /// It belongs to a group of processes, and not to the program.
  bool is_dedicated = false;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual int device_count() const = 0;
  /// One line, for `config`.
  virtual std::string describe() const = 0;
  virtual DeviceProperties properties(int device) const = 0;
  virtual bool has_fp64(int /*device*/) const { return true; }
  virtual bool can_access_peer(int device, int peer) const = 0;
  /// Whether peer access, where these devices have it, covers that memory. Another library's
  /// allocator may have mapped it for its own device alone.
  virtual bool is_open_to(std::span<const int> /*devices*/, const Storage& /*storage*/) {
    return true;
  }
  /// Whether work on `device` can use that memory, which is on a device of this backend.
  bool reaches(int device, const Storage& storage) {
    return device == storage.device.index ||
           (can_access_peer(device, storage.device.index) && is_open_to({&device, 1}, storage));
  }
  /// The hardware that the driver has as this thread's current device, which other libraries set
  /// too. Nothing if it has none.
  virtual std::optional<int> thread_device() const { return std::nullopt; }
  /// Without `start`, it starts no device and never throws.
  virtual void set_thread_device(int /*device*/, bool /*start*/) {}
  /// The number by which other libraries know the device. Several may share a piece of hardware.
  virtual int hardware_device(int device) const { return device; }
  /// Its id in DLPack.
  virtual int exchange_number(int device) const { return hardware_device(device); }
  /// Calls another library, such as NCCL, which works on the thread's current device.
  virtual void call_on(int /*device*/, FunctionRef<void()> function) { function(); }

  /// Aligned to 64 bytes at least. Throws MemoryError.
  virtual std::shared_ptr<Storage> allocate(int device, int64_t size_bytes) = 0;
  virtual void empty_cache() {}

  /// The host cannot reach such devices' memory, and they reach only host memory that is locked.
  virtual bool is_discrete() const { return false; }
  /// These two are for discrete devices.
  virtual std::shared_ptr<Storage> allocate_locked(int64_t /*size_bytes*/) { return nullptr; }
  virtual bool is_locked(const Storage& /*storage*/) { return false; }

  /// `plan` outlives the result.
  virtual std::unique_ptr<const Program> compile(const plan::Plan& plan) = 0;
  /// Null unless it has any.
  virtual const WeightKernels* weight_kernels() const { return nullptr; }

  /// Queues live as long as the backend. The runtime makes one at a time.
  virtual Queue& make_queue(const QueueSpec& spec) = 0;
  /// Null if `handle` names no native stream of the device.
  virtual Queue* wrap_queue(const QueueSpec& /*spec*/, uintptr_t /*handle*/) { return nullptr; }
  virtual void synchronize(int device) = 0;
  /// After the host has waited: throws the error of a function on a stream, unless the wait did.
  virtual void report_failures() {}

  /// Null unless processes can share its memory.
  virtual Interprocess* interprocess() { return nullptr; }
  /// For a backend that checks programs.
  virtual Observer* observer() { return nullptr; }
};

inline constexpr size_t kMaxDeviceTypes = 8;

struct BackendEntry {
  DeviceType type;
  std::string_view name;
  /// Called on the type's first use. Throws DeviceError, saying what is missing.
  std::unique_ptr<Backend> (*start)() = nullptr;
  /// For a backend that has no `start`, because the program installs it.
  std::string_view how_to_start{};
};

/// In the order of DeviceType. backends/table.cpp defines it, so that this layer includes no
/// backend.
std::span<const BackendEntry> backend_table();

}  // namespace restride::runtime
