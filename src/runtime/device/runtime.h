#pragma once

// A started backend, with its streams, allocators and executor; and the table that starts them.

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/system/fork.h"
#include "core/system/fork_safe_mutex.h"
#include "runtime/device/observer.h"
#include "runtime/exec/executor.h"
#include "runtime/memory/caching_allocator.h"

namespace restride::runtime {

std::string why_absent(DeviceType type);

/// Lives as long as its runtime.
struct StreamState {
  Runtime& runtime;
  QueueSpec spec;
  Queue& queue;
  /// Queues for links 1 and up. Sharing them would order one user's stream after another's.
  std::vector<Queue*> links{};
};

/// Something that finds faults in enqueued work after its call has returned.
class FaultSource {
 public:
  /// Called when the host has waited for a device. Throws a fault that nobody has heard of.
  virtual void report() = 0;

 protected:
  ~FaultSource() = default;
};

/// A backend in use: its streams, allocators and executor. Thread-safe.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  Runtime(DeviceType type, std::shared_ptr<Backend> backend);

  static Runtime& cpu();
  /// Null if the backend is absent. The first call for CUDA loads its driver.
  static std::shared_ptr<Runtime> find(DeviceType type);
  /// The same, but it loads nothing.
  static std::shared_ptr<Runtime> find_started(DeviceType type);
  /// Throws unless the device can be used, and replaces an index of kCurrent.
  static std::shared_ptr<Runtime> of(Device& device);
  static std::shared_ptr<Runtime> of(std::optional<Device>& device);
  static DeviceType accelerator();
  /// Whether any backend but the CPU's has started. Cheap.
  static bool has_devices() { return num_installed.load(std::memory_order_relaxed) > 0; }

  /// Makes the devices exist. False if their type has a backend already.
  bool install();
  /// Ends that. No work is running, and none will.
  void close();

  /// Throws DeviceError if the runtime is closed, or belongs to the parent of a fork.
  Runtime& checked(std::string_view op);
  bool is_usable() const;
  /// Throws DeviceError for memory of an earlier runtime of this type.
  void check_owns(std::string_view op, const Storage& storage) const;

  DeviceType type() const { return type_; }
  uint64_t id() const { return id_; }
  /// Whether a launch may still be running when it returns.
  bool is_asynchronous() const { return type_ != DeviceType::kCpu; }
  Backend& backend() { return *backend_; }
  Executor& executor() { return executor_; }
  /// Not for the CPU.
  CachingAllocator& allocator(int device) { return *allocators_[device]; }
  /// For the device's current stream.
  std::shared_ptr<Storage> allocate(int device, int64_t size_bytes);

  /// For when the host has waited for some work: lets go of its memory, and throws its errors.
  void after_wait();
  void add_fault_source(const std::shared_ptr<FaultSource>& source);

  /// The calling thread's. On CUDA it is the one that PyTorch and the others also have as current.
  int current_device();
  void set_current_device(int device);
  /// The same for a guard that ends. It never throws, and starts no GPU that no one has used.
  void restore_current_device(int device);
  StreamState*& current_stream(int device);

  StreamState& default_stream(int device) { return *defaults_[device]; }
  StreamState& pooled_stream(int device, int priority);
  /// One that nobody else has for as long as the result lives, for work that waits for peers.
  Stream dedicated_stream(int device);
  /// Throws ValueError if the device has no such stream.
  StreamState& stream_with_id(int device, int64_t stream_id);
  StreamState& external_stream(int device, uintptr_t handle);
  /// Link 0 is the stream itself.
  Queue& link_of(StreamState& stream, int link);
  /// Keeps the runtime alive.
  Stream share(StreamState& stream) {
    return Stream(std::shared_ptr<StreamState>(shared_from_this(), &stream));
  }

 private:
  struct PerThread;
  struct Pool {
    std::vector<StreamState*> streams;
    size_t handed_out = 0;
  };

  static inline std::atomic<int> num_installed{0};

  PerThread& per_thread();
  QueueSpec next_spec(int device, int priority) const;

  DeviceType type_;
  uint64_t id_;
  ForkDetector fork_;
  std::atomic<bool> closed_{false};
  std::shared_ptr<Backend> backend_;
  std::vector<std::shared_ptr<CachingAllocator>> allocators_;
  std::vector<StreamState*> defaults_;
  ForkSafeMutex streams_mutex_;
  std::deque<StreamState> streams_;
  std::map<std::pair<int, int>, Pool> pools_;         // by device and priority
  std::multimap<int, StreamState*> spare_dedicated_;  // by device
  std::vector<std::weak_ptr<FaultSource>> fault_sources_;
  Executor executor_;
};

/// The backend that checks programs, if there is one that can be used.
std::shared_ptr<Runtime> find_observer();

/// Tells it what the host is about to do.
template <class Accesses>
void announce_host_access(const Accesses& accesses) {
  if (!Runtime::has_devices()) return;
  if (const std::shared_ptr<Runtime> observer = find_observer()) {
    observer->backend().observer()->observe_host(accesses);
  }
}

}  // namespace restride::runtime
