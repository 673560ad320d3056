#pragma once

#include <list>
#include <memory>
#include <string_view>
#include <vector>

#include "core/function_ref.h"
#include "runtime/backend.h"
#include "runtime/hazards.h"
#include "runtime/plan_cache.h"

namespace restride {

/// A plan checked against its tensors, ready to run any number of times. It keeps them alive.
struct BoundPlan {
  int device_index = 0;
  /// Run in order: none for a copy onto itself, two when the plan is staged.
  std::vector<std::shared_ptr<const CompiledPlan>> steps;
  std::vector<std::byte*> addresses;
  std::vector<std::shared_ptr<Storage>> storages;
};

/// Runs plans on one backend and owns all ordering: it checks devices, stages overlapping inputs,
/// and keeps programs and buffers alive until an asynchronous launch has finished. Thread-safe.
class Executor {
 public:
  explicit Executor(std::unique_ptr<Backend> backend);
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// The process's executor for a device. Throws DeviceError or IndexError if there is none.
  static Executor& of(Device device);

  Backend& backend() { return *backend_; }
  PlanCache& cache() { return cache_; }

  std::shared_ptr<const CompiledPlan> compile(Plan plan);
  /// Calls `make_plan` only if the cache lacks `key`.
  std::shared_ptr<const CompiledPlan> cached(const PlanKey& key, FunctionRef<Plan()> make_plan);

  /// `op` names the caller in errors. Nothing is written if this throws ValueError.
  void run(std::string_view op, const std::shared_ptr<const CompiledPlan>& plan, Buffers buffers);
  std::shared_ptr<const BoundPlan> bind(std::string_view op,
                                        const std::shared_ptr<const CompiledPlan>& plan,
                                        Buffers buffers);
  void run(const std::shared_ptr<const BoundPlan>& bound);

  /// Waits for this thread's current stream, and releases what its launches held.
  void synchronize(int device_index);

 private:
  struct InFlight {
    std::unique_ptr<Event> done;
    std::shared_ptr<const BoundPlan> bound;
  };

  std::shared_ptr<const BoundPlan> bind_checked(const std::shared_ptr<const CompiledPlan>& plan,
                                                Buffers buffers, const Hazards& hazards);
  void release_finished();

  std::unique_ptr<Backend> backend_;
  PlanCache cache_;
  ForkSafeMutex in_flight_mutex_;
  std::list<InFlight> in_flight_;
};

}  // namespace restride
