// The executor's ordering: what it enqueues where, with which waits, and what it keeps alive.

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "core/check.h"
#include "plan/move/tensor_moves.h"
#include "runtime/device/runtime.h"
#include "runtime/exec/host_copies.h"
#include "runtime/exec/safeguard.h"
#include "runtime/exec/schedule_run.h"
#include "runtime/interop/framework.h"
#include "runtime/memory/pinned.h"

namespace restride::runtime {
namespace {

/// The chunks that may be under way. Three keep the host and the bus busy. A non-blocking upload
/// waits only when the pinned memory that it holds would grow past all reason.
constexpr size_t kMostChunks = 3;
constexpr size_t kMostNonBlockingChunks = 32;

bool is_stream_ordered(const Storage& storage) {
  return storage.kind == Storage::Kind::kStreamOrdered || storage.kind == Storage::Kind::kFramework;
}

/// Whether the executor must keep it alive under work on a queue. A framework looks after its own
/// memory in graphs too.
bool needs_holding(const Storage& storage, bool is_capturing) {
  return !is_stream_ordered(storage) ||
         (is_capturing && storage.kind != Storage::Kind::kFramework &&
          upholds(Safeguard::kHoldForGraph));
}

template <class Visit>
void for_each_tensor(const LaunchOptions& accesses, const Visit& visit) {
  for (const Tensor& tensor : accesses.reads) visit(tensor);
  for (const Tensor& tensor : accesses.writes) visit(tensor);
}

}  // namespace

void Executor::run(const BoundPlan& bound) {
  FrameworkStreams streams(runtime_, bound.pointers);
  for (const Tensor& tensor : bound.tensors) admit(bound.op, tensor);
  std::optional<WithScratch> buffers;
  if (!bound.scratch.empty()) buffers.emplace(runtime_, bound.pointers, bound.scratch);
  for (const std::shared_ptr<const CompiledPlan>& phase : bound.phases) {
    enqueue(buffers ? buffers->launch(bound.op, phase)
                    : Launch{bound.op, phase, bound.pointers, bound.addresses},
            bound.non_blocking);
  }
  streams.join();
}

StreamPoint Executor::run(const ScheduleLaunch& launch) {
  FrameworkStreams streams(runtime_, launch.tensors);
  for (const Tensor* tensor : launch.tensors) {
    runtime_.check_owns(launch.op, *tensor->storage());
    admit(launch.op, *tensor);
  }
  ScheduleRun(runtime_, launch).finish(/*blocks=*/false);
  streams.join();
  Queue& queue = runtime_.current_stream(launch.tensors[0]->device().index)->queue;
  return {&queue, queue.record(/*timed=*/false)};
}

void Executor::enqueue(const Launch& launch, bool non_blocking) {
  if (!runtime_.is_asynchronous()) {
    run_on_host(launch);
  } else if (!launch.compiled->chunks.empty()) {
    enqueue_chunks(launch, non_blocking);
  } else if (!launch.compiled->program) {
    ScheduleRun(runtime_, {launch.op, launch.compiled->schedule, launch.tensors})
        .finish(!non_blocking);
  } else if (!launch.compiled->uses.empty()) {
    enqueue_on(runtime_.current_stream(launch.tensors.front()->device().index)->queue, launch);
  }
}

void Executor::enqueue_chunks(const Launch& launch, bool non_blocking) {
  bool uploads = false;
  bool downloads = false;
  std::set<int> devices;
  for (const BufferUse use : launch.compiled->uses) {
    const Device device = launch.tensors[use.buffer]->device();
    if (device == Device()) {
      (use.writes ? downloads : uploads) = true;
    } else {
      devices.insert(device.index);
    }
  }
  // A blocking copy reads its source in the stream's turn, though it is the host that reads.
  for (const int device : devices) {
    Queue& queue = runtime_.current_stream(device)->queue;
    if (uploads && !non_blocking && !queue.is_capturing() &&
        upholds(Safeguard::kWaitBeforePacking)) {
      queue.record(/*timed=*/false)->synchronize();
    }
  }
  const size_t most = non_blocking && !downloads ? kMostNonBlockingChunks : kMostChunks;
  std::deque<ScheduleRun> under_way;
  for (const CompiledSchedule& chunk : launch.compiled->chunks) {
    if (under_way.size() == most) {
      under_way.front().finish(/*blocks=*/true);
      under_way.pop_front();
    }
    under_way.emplace_back(runtime_, ScheduleLaunch{launch.op, chunk, launch.tensors});
  }
  for (ScheduleRun& run : under_way) run.finish(!non_blocking);
}

void Executor::enqueue_on(Queue& queue, const Launch& launch) {
  const bool is_capturing = queue.is_capturing();
  std::vector<std::shared_ptr<Storage>> storages;
  for (const BufferUse use : launch.compiled->uses) {
    const std::shared_ptr<Storage>& storage = launch.tensors[use.buffer]->storage();
    if (needs_holding(*storage, is_capturing)) storages.push_back(storage);
  }
  queue.launch(launch);
  retain(queue, std::move(storages));
}

void Executor::retain_used(Queue& queue, std::span<const Tensor> tensors) {
  const bool is_capturing = queue.is_capturing();
  std::vector<std::shared_ptr<Storage>> storages;
  for (const Tensor& tensor : tensors) {
    if (needs_holding(*tensor.storage(), is_capturing)) storages.push_back(tensor.storage());
  }
  retain(queue, std::move(storages));
}

void Executor::hold_until_done(Queue& queue, std::span<const Tensor> tensors) {
  std::vector<std::shared_ptr<Storage>> storages;
  for (const Tensor& tensor : tensors) {
    CachingAllocator::record_stream(*tensor.storage(), queue);
    if (tensor.storage()->framework != nullptr) storages.push_back(tensor.storage());
  }
  retain(queue, std::move(storages));
}

void Executor::run_tasks(std::span<const TaskLaunch> launches) {
  const auto current = [&](int device) -> Queue& { return runtime_.current_stream(device)->queue; };
  if (!runtime_.is_asynchronous()) {
    for (const TaskLaunch& launch : launches) {
      for_each_tensor(launch.accesses,
                      [&](const Tensor& own) { admit(launch.accesses.name, own); });
      announce_host_access(launch.accesses);
      current(0).run(launch.task, launch.accesses);
    }
    return;
  }
  std::vector<const Tensor*> tensors;
  std::vector<std::set<int>> peers(launches.size());
  for (size_t i = 0; i < launches.size(); ++i) {
    for_each_tensor(launches[i].accesses, [&](const Tensor& tensor) {
      tensors.push_back(&tensor);
      if (tensor.device().index != launches[i].device) peers[i].insert(tensor.device().index);
    });
  }
  FrameworkStreams streams(runtime_, tensors);
  for (const Tensor* tensor : tensors) admit(launches[0].accesses.name, *tensor);
  // All are recorded first and joined last, so that no task waits for another.
  std::map<int, std::shared_ptr<NativeEvent>> began;
  for (const std::set<int>& own : peers) {
    for (const int peer : own) {
      if (!began.contains(peer)) began[peer] = current(peer).record(/*timed=*/false);
    }
  }
  std::vector<std::pair<int, std::shared_ptr<NativeEvent>>> joins;
  for (size_t i = 0; i < launches.size(); ++i) {
    Queue& queue = current(launches[i].device);
    for (const int peer : peers[i]) {
      if (upholds(Safeguard::kWaitForTaskPeers)) queue.wait(*began[peer]);
    }
    const bool is_capturing = queue.is_capturing();
    std::vector<std::shared_ptr<Storage>> storages;
    for_each_tensor(launches[i].accesses, [&](const Tensor& tensor) {
      if (needs_holding(*tensor.storage(), is_capturing)) storages.push_back(tensor.storage());
    });
    queue.run(launches[i].task, launches[i].accesses);
    retain(queue, std::move(storages));
    for (const int peer : peers[i]) joins.emplace_back(peer, queue.record(/*timed=*/false));
  }
  for (const auto& [peer, done] : joins) {
    if (upholds(Safeguard::kJoinTaskPeers)) current(peer).wait(*done);
  }
  streams.join();
}

void Executor::call(StreamState& stream, StreamFunction function, const LaunchOptions& options) {
  const Device own{runtime_.type(), stream.spec.device};
  std::vector<std::shared_ptr<Storage>> storages;
  for (const std::vector<Tensor>* tensors : {&options.reads, &options.writes}) {
    for (const Tensor& tensor : *tensors) {
      RESTRIDE_CHECK(tensor.device() == Device() || tensor.device().type == own.type,
                     "launch: a tensor is on {} and the stream on {}; it must be on the cpu or a "
                     "device of the stream's type",
                     to_string(tensor.device()), to_string(own));
      RESTRIDE_CHECK(tensors == &options.reads || !tensor.read_only(),
                     "launch: tensor {} of writes is read-only", &tensor - tensors->data());
      if (tensor.device() != Device()) runtime_.check_owns("launch", *tensor.storage());
      check_intact("launch", *tensor.storage());
      if (tensor.storage()->foreign != nullptr && tensor.device() == own) {
        tensor.storage()->foreign->record_stream(stream.queue.handle());
      }
      if (!is_stream_ordered(*tensor.storage())) storages.push_back(tensor.storage());
    }
  }
  if (runtime_.backend().is_discrete()) {
    call_through_host(stream, std::move(function), options);
    return;
  }
  if (!runtime_.is_asynchronous()) announce_host_access(options);
  stream.queue.call(std::move(function), options);
  if (runtime_.is_asynchronous()) retain(stream.queue, std::move(storages));
}

/// The function gets pinned copies of the tensors that are on a device.
void Executor::call_through_host(StreamState& stream, StreamFunction function,
                                 const LaunchOptions& options) {
  if (stream.queue.is_capturing()) fail<DeviceError>("launch: a graph cannot capture a function");
  for_each_tensor(options, [&](const Tensor& tensor) {
    RESTRIDE_CHECK(tensor.device() == Device() ||
                       runtime_.backend().reaches(stream.spec.device, *tensor.storage()),
                   "launch: a tensor is on {}, which the stream's device has no peer access to",
                   to_string(tensor.device()));
  });
  const HostCopies copies(runtime_, options);
  const auto copy = [&](const Tensor& to, const Tensor& from) {
    const plan::TensorSpec source{&from.layout(), from.dtype()};
    const std::array tensors = {&to, &from};
    const std::array addresses = {static_cast<std::byte*>(to.data_ptr()),
                                  static_cast<std::byte*>(from.data_ptr())};
    enqueue_on(
        stream.queue,
        {"launch",
         compile(plan::plan_elementwise({&to.layout(), to.dtype()}, {&source, 1}, plan::Expr())),
         tensors, addresses});
  };
  for (const auto& [to, from] : copies.before) copy(to, from);
  stream.queue.call(std::move(function), copies.on_host);
  for (const auto& [to, from] : copies.after) copy(to, from);
}

// Released memory is destroyed after the lock is dropped, because that runs its owner's code.

void Executor::retain(Queue& queue, std::vector<std::shared_ptr<Storage>> storages) {
  if (storages.empty() || !upholds(Safeguard::kRetain)) return;
  InFlight added{queue.record(/*timed=*/false), std::move(storages)};
  for (const std::shared_ptr<Storage>& storage : added.storages) {
    if (storage->foreign != nullptr && storage->device == Device()) {
      added.guards.push_back(storage->foreign->keep_in_place());
    }
  }
  std::list<InFlight> finished;
  const std::scoped_lock lock(in_flight_mutex_);
  while (!in_flight_.empty() && in_flight_.front().done->poll()) {
    finished.splice(finished.end(), in_flight_, in_flight_.begin());
  }
  std::list<InFlight>& list = added.done->is_captured() ? captured_ : in_flight_;
  // Graphs die in any order, so each call looks at another.
  if (!captured_.empty()) {
    std::list<InFlight>& next = captured_.front().done->poll() ? finished : captured_;
    next.splice(next.end(), captured_, captured_.begin());
  }
  list.push_back(std::move(added));
}

void Executor::release_finished() {
  if (!runtime_.is_asynchronous()) return;
  std::list<InFlight> finished;
  const std::scoped_lock lock(in_flight_mutex_);
  for (std::list<InFlight>* list : {&in_flight_, &captured_}) {
    for (auto entry = list->begin(); entry != list->end();) {
      const auto candidate = entry++;
      if (candidate->done->poll()) finished.splice(finished.end(), *list, candidate);
    }
  }
}

void Executor::release_all() {
  std::list<InFlight> all;
  const std::scoped_lock lock(in_flight_mutex_);
  all.swap(in_flight_);
  all.splice(all.end(), captured_);
}

}  // namespace restride::runtime
