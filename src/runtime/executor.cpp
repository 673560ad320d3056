#include "runtime/executor.h"

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/small_buffer.h"

namespace restride {
namespace {

constexpr int64_t kPlanCacheBytes = 32 * kMiB;

Hazards check(std::string_view op, const Plan& plan, Buffers buffers) {
  const Device device = buffers.tensors.front()->device();
  for (const Tensor* tensor : buffers.tensors) {
    RESTRIDE_CHECK(tensor->device() == device,
                   "{}: tensors are on {} and {}; they must share a device", op, to_string(device),
                   to_string(tensor->device()));
  }
  return find_hazards(op, plan, buffers);
}

}  // namespace

Executor::Executor(std::unique_ptr<Backend> backend)
    : backend_(std::move(backend)), cache_(kPlanCacheBytes) {}

Executor::~Executor() {
  for (const InFlight& launch : in_flight_) launch.done->synchronize();
}

Executor& Executor::of(Device device) {
  if (device.type != DeviceType::kCpu) {
    fail<DeviceError>("device {} is not available; this build has only the cpu backend",
                      to_string(device));
  }
  // Never destroyed: other threads may still be working when the process exits.
  static auto* const cpu = new Executor(make_cpu_backend());
  if (const int count = cpu->backend_->capabilities().device_count;
      device.index < 0 || device.index >= count) {
    fail<IndexError>("device {} has an index outside [0, {})", to_string(device), count);
  }
  return *cpu;
}

std::shared_ptr<const CompiledPlan> Executor::compile(Plan plan) {
  std::unique_ptr<const Program> program = backend_->compile(plan);
  return std::make_shared<const CompiledPlan>(CompiledPlan{std::move(plan), std::move(program)});
}

std::shared_ptr<const CompiledPlan> Executor::cached(const PlanKey& key,
                                                     FunctionRef<Plan()> make_plan) {
  std::shared_ptr<const CompiledPlan> plan = cache_.find(key);
  if (!plan) {
    plan = compile(make_plan());
    cache_.insert(key, plan);
  }
  return plan;
}

void Executor::run(std::string_view op, const std::shared_ptr<const CompiledPlan>& plan,
                   Buffers buffers) {
  const Hazards hazards = check(op, plan->plan, buffers);
  if (backend_->capabilities().asynchronous || hazards.is_identity || !hazards.endangered.empty()) {
    run(bind_checked(plan, buffers, hazards));
    return;
  }
  // The caller's references outlast a synchronous launch, so it needs no binding.
  SmallBuffer<std::byte*> addresses(buffers.tensors.size());
  for (size_t i = 0; i < buffers.tensors.size(); ++i) {
    addresses[i] = static_cast<std::byte*>(buffers.tensors[i]->data_ptr());
  }
  backend_->current_stream(buffers.tensors.front()->device().index)
      .launch(*plan->program, addresses.span());
}

std::shared_ptr<const BoundPlan> Executor::bind(std::string_view op,
                                                const std::shared_ptr<const CompiledPlan>& plan,
                                                Buffers buffers) {
  return bind_checked(plan, buffers, check(op, plan->plan, buffers));
}

std::shared_ptr<const BoundPlan> Executor::bind_checked(
    const std::shared_ptr<const CompiledPlan>& plan, Buffers buffers, const Hazards& hazards) {
  auto bound = std::make_shared<BoundPlan>();
  bound->device_index = buffers.tensors.front()->device().index;
  for (const Tensor* tensor : buffers.tensors) {
    bound->addresses.push_back(static_cast<std::byte*>(tensor->data_ptr()));
    bound->storages.push_back(tensor->storage());
  }
  if (hazards.is_identity) return bound;
  if (hazards.endangered.empty()) {
    bound->steps = {plan};
    return bound;
  }
  StagedPlan staged = stage(plan->plan, hazards.endangered);
  bound->storages.push_back(backend_->allocate(bound->device_index, staged.scratch_bytes));
  bound->addresses.push_back(bound->storages.back()->data);
  bound->steps = {compile(std::move(staged.to_scratch)), compile(std::move(staged.to_outputs))};
  return bound;
}

void Executor::run(const std::shared_ptr<const BoundPlan>& bound) {
  Stream& stream = backend_->current_stream(bound->device_index);
  for (const std::shared_ptr<const CompiledPlan>& step : bound->steps) {
    stream.launch(*step->program, bound->addresses);
    if (!backend_->capabilities().asynchronous) continue;
    // After every step, so that the first stays covered if the second fails to launch.
    release_finished();
    InFlight launch{stream.record(), bound};
    const std::scoped_lock lock(in_flight_mutex_);
    in_flight_.push_back(std::move(launch));
  }
}

void Executor::synchronize(int device_index) {
  backend_->current_stream(device_index).synchronize();
  release_finished();
}

void Executor::release_finished() {
  // Destroyed after the lock is dropped: releasing a buffer runs its owner's code.
  std::list<InFlight> finished;
  const std::scoped_lock lock(in_flight_mutex_);
  while (!in_flight_.empty() && in_flight_.front().done->query()) {
    finished.splice(finished.end(), in_flight_, in_flight_.begin());
  }
}

}  // namespace restride
