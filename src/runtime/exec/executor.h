#pragma once

// The executor: it enqueues plans, and adds every wait and retention that they need.

#include <list>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "core/function_ref.h"
#include "restride/plan/topology.h"
#include "runtime/device/backend.h"
#include "runtime/exec/hazards.h"
#include "runtime/exec/plan_cache.h"
#include "runtime/exec/schedule_run.h"

namespace restride::runtime {

class Runtime;
struct StreamState;

/// How an op may move data between devices, and between them and the host.
struct Crossing {
  /// The op returns before devices are done with the caller's host memory.
  bool non_blocking = false;
  /// A ring or a line joins the devices in the order of the outputs.
  Topology topology = Topology::kDirect;
  int num_links = 1;
};

struct Call {
  /// Names the caller in errors and reports.
  std::string_view op;
  Buffers buffers;
  /// Without it, tensors on different devices are refused.
  const Crossing* crossing = nullptr;
};

/// A plan checked against its tensors, ready to run any number of times. It keeps them alive.
struct BoundPlan {
  std::string op;
  std::shared_ptr<Runtime> runtime;
  bool non_blocking = false;
  std::vector<Tensor> tensors{};
  std::vector<const Tensor*> pointers{};
  std::vector<std::byte*> addresses{};
  /// Run in order: none for a copy onto itself, and two, through `scratch`, when it is staged.
  std::vector<std::shared_ptr<const CompiledPlan>> phases{};
  std::vector<plan::ScratchBuffer> scratch{};
};

struct StreamPoint {
  const Queue* queue;
  std::shared_ptr<NativeEvent> event;
};

struct TaskLaunch {
  const tasks::Task& task;
  int device;
  /// Tensors on that device, or on peers that it can reach.
  const LaunchOptions& accesses;
};

/// Runs a plan on the executor of its tensors' devices. `key` holds everything but the devices that
/// the plan depends on; `make_plan` is called only if the cache lacks it. Nothing is written if
/// this throws ValueError.
void execute(const Call& call, PlanKey& key, FunctionRef<plan::Plan()> make_plan);
std::shared_ptr<const BoundPlan> bind_plan(const Call& call, PlanKey& key,
                                           FunctionRef<plan::Plan()> make_plan);
void execute(const BoundPlan& bound);
/// Loads the kernel that the plan needs on that device, if its buffers will be aligned and apart.
void load_kernel(Device device, plan::Plan plan, size_t num_buffers);

/// Runs plans on one backend and owns all ordering: it checks devices, stages overlapping inputs,
/// routes data between devices, waits between their streams, and keeps memory alive. Thread-safe.
class Executor {
 public:
  explicit Executor(Runtime& runtime);

  PlanCache& cache() { return cache_; }

  /// For tensors on one device.
  std::shared_ptr<const CompiledPlan> compile(plan::Plan plan);
  /// For a schedule that needs no waits, because all its steps are on one stream.
  CompiledSchedule compile(plan::Schedule schedule);
  std::shared_ptr<const CompiledPlan> cached(const Call& call, PlanKey& key,
                                             FunctionRef<plan::Plan()> make_plan);

  void run(const Call& call, const std::shared_ptr<const CompiledPlan>& compiled);
  std::shared_ptr<const BoundPlan> bind(const Call& call,
                                        const std::shared_ptr<const CompiledPlan>& compiled);
  void run(const BoundPlan& bound);
  /// On the stream that an op on its tensors would use. The caller has found their hazards.
  /// Gives the point after its last step.
  StreamPoint run(const ScheduleLaunch& launch);
  void call(StreamState& stream, StreamFunction function, const LaunchOptions& options);
  /// Each task goes on its device's current stream, and in its turn on those of the peers whose
  /// memory it uses. They are not ordered among themselves.
  void run_tasks(std::span<const TaskLaunch> launches);
  /// A plan that has a program.
  void enqueue_on(Queue& queue, const Launch& launch);
  /// After other work on these tensors has been enqueued: holds what the queue's order does not.
  void retain_used(Queue& queue, std::span<const Tensor> tensors);
  /// For tensors of other streams: their memory is not reused before the queue's work is done.
  void hold_until_done(Queue& queue, std::span<const Tensor> tensors);

  /// How much pageable memory crosses to or from discrete devices at a time. Tests shrink it.
  int64_t chunk_bytes = 16 * kMiB;
  /// The bytes that a task's item should read and write. Tests shrink it.
  int64_t item_bytes;

  /// Lets go of the memory that finished work was using.
  void release_finished();
  void release_all();

 private:
  struct InFlight {
    std::shared_ptr<NativeEvent> done;
    std::vector<std::shared_ptr<Storage>> storages;
    /// For another library's host memory, which holding its storage does not keep.
    std::vector<std::shared_ptr<void>> guards{};
  };

  std::shared_ptr<const CompiledPlan> compile_for(const Call& call, plan::Plan plan,
                                                  std::span<const plan::Place> places);
  CompiledSchedule compile_route(const Crossing& crossing, const plan::Plan& plan,
                                 std::span<const plan::Place> places,
                                 std::vector<bool> out_of_reach);
  void check_fp64(const Call& call);
  /// Before any use, and with the streams current that it will be on.
  void admit(std::string_view op, const Tensor& tensor) {
    if (tensor.storage()->foreign != nullptr) admit_foreign(op, *tensor.storage());
  }
  void admit_foreign(std::string_view op, const Storage& storage);
  std::shared_ptr<const BoundPlan> bind_checked(const Call& call,
                                                const std::shared_ptr<const CompiledPlan>& compiled,
                                                const Hazards& hazards);
  void enqueue(const Launch& launch, bool non_blocking);
  void enqueue_chunks(const Launch& launch, bool non_blocking);
  void call_through_host(StreamState& stream, StreamFunction function,
                         const LaunchOptions& options);
  void retain(Queue& queue, std::vector<std::shared_ptr<Storage>> storages);

  Runtime& runtime_;
  PlanCache cache_;
  std::mutex in_flight_mutex_;
  std::list<InFlight> in_flight_;
  /// What graphs use. It stays long, so it would hold up the rest.
  std::list<InFlight> captured_;
};

}  // namespace restride::runtime
