#include "backends/sim/actions.h"

#include <algorithm>

#include "backends/cpu/program.h"
#include "backends/sim/check/access.h"
#include "core/check.h"
#include "runtime/device/runtime.h"
#include "tasks/task.h"

namespace restride::sim {
namespace {

/// The memory of a kernel.
class UsedMemory {
 public:
  void add(const Tensor& tensor) {
    if (std::shared_ptr<Lease> lease = lease_of(*tensor.storage())) {
      leases_.push_back(std::move(lease));
    } else if (tensor.numel() > 0) {
      others_.push_back(tensor.storage());
    }
  }

  void begin_use() const {
    if (std::ranges::any_of(others_, &std::weak_ptr<runtime::Storage>::expired)) {
      fail<DeviceError>("its memory was freed before it ran");
    }
    for (const std::shared_ptr<Lease>& lease : leases_) lease->begin_use();
  }

 private:
  std::vector<std::shared_ptr<Lease>> leases_;
  std::vector<std::weak_ptr<runtime::Storage>> others_;
};

class MoveAction final : public Action {
 public:
  explicit MoveAction(const runtime::Launch& launch)
      : compiled_(launch.compiled), addresses_(launch.addresses.begin(), launch.addresses.end()) {
    for (const runtime::BufferUse use : compiled_->uses) memory_.add(*launch.tensors[use.buffer]);
  }

  void run() override {
    memory_.begin_use();
    static_cast<const cpu::CpuProgram&>(*compiled_->program).run(addresses_);
  }

 private:
  std::shared_ptr<const runtime::CompiledPlan> compiled_;
  std::vector<std::byte*> addresses_;
  UsedMemory memory_;
};

class TurnAction : public Action {
 public:
  explicit TurnAction(const LaunchOptions& accesses) {
    for (const Tensor& tensor : accesses.reads) memory_.add(tensor);
    for (const Tensor& tensor : accesses.writes) memory_.add(tensor);
  }

  void run() override { memory_.begin_use(); }

 private:
  UsedMemory memory_;
};

class TaskAction final : public TurnAction {
 public:
  TaskAction(const tasks::Task& task, const LaunchOptions& accesses)
      : TurnAction(accesses), task_(task) {}

  void run() override {
    TurnAction::run();
    runtime::Runtime::cpu().default_stream(0).queue.run(task_, {});
  }

 private:
  tasks::Task task_;
};

class FunctionAction final : public Action {
 public:
  FunctionAction(StreamFunction function, const LaunchOptions& options)
      : function_(std::move(function)) {
    for (const Tensor& tensor : options.reads) reads_.push_back(host_view(tensor, true));
    for (const Tensor& tensor : options.writes) writes_.push_back(host_view(tensor, false));
  }

  void run() override {
    for (const std::shared_ptr<Lease>& lease : leases_) lease->begin_use();
    function_(reads_, writes_);
  }
  bool may_block() const override { return true; }

 private:
  /// It keeps a block mapped, in case the function holds on to it, but not allocated.
  Tensor host_view(const Tensor& tensor, bool read_only) {
    const runtime::Storage& storage = *tensor.storage();
    runtime::Storage view{
        .data = storage.data, .size_bytes = storage.size_bytes, .read_only = read_only};
    if (std::shared_ptr<Lease> lease = lease_of(storage)) {
      view.owner = leases_.emplace_back(std::move(lease));
    } else {
      view.owner = tensor.storage();
      view.foreign = storage.foreign;
    }
    return {std::make_shared<runtime::Storage>(std::move(view)), tensor.layout(), tensor.dtype()};
  }

  StreamFunction function_;
  std::vector<std::shared_ptr<Lease>> leases_;
  std::vector<Tensor> reads_;
  std::vector<Tensor> writes_;
};

class PeerWaitAction final : public Action {
 public:
  explicit PeerWaitAction(std::function<void()> wait) : wait_(std::move(wait)) {}
  void run() override { wait_(); }
  bool may_block() const override { return true; }
  bool involves_peers() const override { return true; }

 private:
  std::function<void()> wait_;
};

class TimestampAction final : public Action {
 public:
  explicit TimestampAction(std::shared_ptr<Time> time) : time_(std::move(time)) {}
  void run() override { *time_ = std::chrono::steady_clock::now(); }

 private:
  std::shared_ptr<Time> time_;
};

}  // namespace

std::unique_ptr<Action> make_move_action(const runtime::Launch& launch) {
  return std::make_unique<MoveAction>(launch);
}

std::unique_ptr<Action> make_task_action(const tasks::Task& task, const LaunchOptions& accesses) {
  return std::make_unique<TaskAction>(task, accesses);
}

std::unique_ptr<Action> make_function_action(StreamFunction function,
                                             const LaunchOptions& options) {
  return std::make_unique<FunctionAction>(std::move(function), options);
}

std::unique_ptr<Action> make_peer_wait_action(std::function<void()> wait) {
  return std::make_unique<PeerWaitAction>(std::move(wait));
}

std::unique_ptr<Action> make_turn_action(const LaunchOptions& accesses) {
  return std::make_unique<TurnAction>(accesses);
}

std::unique_ptr<Action> make_timestamp_action(std::shared_ptr<Time> time) {
  return std::make_unique<TimestampAction>(std::move(time));
}

}  // namespace restride::sim
