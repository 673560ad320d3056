// Checks, compiles and binds plans. launch.cpp enqueues them.

#include "runtime/exec/executor.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/small_buffer.h"
#include "plan/schedule/chunks.h"
#include "plan/schedule/route.h"
#include "plan/schedule/staging.h"
#include "runtime/device/runtime.h"
#include "runtime/exec/safeguard.h"
#include "runtime/interop/framework.h"
#include "runtime/memory/pinned.h"

namespace restride::runtime {
namespace {

constexpr int64_t kPlanCacheBytes = 32 * kMiB;

bool is_on_one_device(Buffers buffers) {
  const Device first = buffers.tensors.front()->storage()->device;
  return std::ranges::all_of(
      buffers.tensors, [&](const Tensor* tensor) { return tensor->storage()->device == first; });
}

bool is_on_cpu(Buffers buffers) {
  return buffers.tensors.front()->storage()->device == Device() && is_on_one_device(buffers);
}

/// Refuses mixtures that the op does not allow, and tensors of a runtime that is gone.
std::shared_ptr<Runtime> runtime_for(const Call& call) {
  Device device = call.buffers.tensors.front()->device();
  for (const Tensor* tensor : call.buffers.tensors) {
    const Device other = tensor->device();
    RESTRIDE_CHECK(other == device || call.crossing != nullptr,
                   "{}: tensors are on {} and {}; they must share a device", call.op,
                   to_string(device), to_string(other));
    if (device.type == DeviceType::kCpu) device = other;
    RESTRIDE_CHECK(other.type == device.type || other.type == DeviceType::kCpu,
                   "{}: tensors are on {} and {}; go through the cpu to change the device type",
                   call.op, to_string(device), to_string(other));
  }
  std::shared_ptr<Runtime> runtime = Runtime::find(device.type);
  if (!runtime) {
    fail<DeviceError>("{}: a tensor on {} belongs to a simulation that has ended", call.op,
                      to_string(device));
  }
  runtime->checked(call.op);
  for (const Tensor* tensor : call.buffers.tensors) {
    if (tensor->device() != Device()) runtime->check_owns(call.op, *tensor->storage());
  }
  return runtime;
}

/// Short runs waste a bus, and most of all those that end inside a cache line.
bool wastes_the_bus(const Tensor& tensor) {
  if (tensor.nbytes() < 256 * kKiB) return false;
  const int64_t size = itemsize(tensor.dtype());
  int64_t run_bytes = size;
  auto bits = reinterpret_cast<int64_t>(tensor.data_ptr());
  for (const int d : plan::nearest_first(tensor.strides())) {
    const int64_t stride = std::abs(tensor.strides()[d]) * size;
    if (stride == run_bytes) {
      run_bytes *= tensor.shape()[d];
    } else if (tensor.shape()[d] > 1) {
      bits |= stride;
    }
  }
  return run_bytes < ((bits | run_bytes) % 64 == 0 ? 256 : 4 * kKiB);
}

std::vector<plan::Place> places_of(Backend& backend, const Call& call) {
  const bool blocks = call.crossing == nullptr || !call.crossing->non_blocking;
  std::vector<plan::Place> places;
  places.reserve(call.buffers.tensors.size());
  for (const Tensor* tensor : call.buffers.tensors) {
    const Storage& storage = *tensor->storage();
    if (storage.device.type != DeviceType::kCpu) {
      places.push_back(storage.device.index);
      continue;
    }
    // A host that waits anyway may as well pack, as it does for pageable memory.
    const bool is_direct = backend.is_discrete()
                               ? backend.is_locked(storage) && !(blocks && wastes_the_bus(*tensor))
                               : is_pinned(storage);
    places.push_back(is_direct ? plan::kPinnedHost : plan::kPageableHost);
  }
  return places;
}

/// For each buffer, whether one of the other devices cannot use it even with peer access.
std::vector<bool> out_of_reach_of(Backend& backend, const Call& call) {
  std::vector<int> devices;
  for (const Tensor* tensor : call.buffers.tensors) {
    const Device device = tensor->device();
    if (device != Device() && std::ranges::count(devices, device.index) == 0) {
      devices.push_back(device.index);
    }
  }
  std::vector<bool> flags;
  flags.reserve(call.buffers.tensors.size());
  for (const Tensor* tensor : call.buffers.tensors) {
    flags.push_back(tensor->device() != Device() &&
                    !backend.is_open_to(devices, *tensor->storage()));
  }
  return flags;
}

}  // namespace

void execute(const Call& call, PlanKey& key, FunctionRef<plan::Plan()> make_plan) {
  const auto run_on = [&](Executor& executor) {
    executor.run(call, executor.cached(call, key, make_plan));
  };
  // The CPU's runtime never goes away, and a small call cannot afford to count references to it.
  if (is_on_cpu(call.buffers)) {
    run_on(Runtime::cpu().executor());
    return;
  }
  try {
    run_on(runtime_for(call)->executor());
  } catch (...) {
    rethrow_naming(call.op);
  }
}

std::shared_ptr<const BoundPlan> bind_plan(const Call& call, PlanKey& key,
                                           FunctionRef<plan::Plan()> make_plan) {
  const std::shared_ptr<Runtime> runtime = runtime_for(call);
  return runtime->executor().bind(call, runtime->executor().cached(call, key, make_plan));
}

void execute(const BoundPlan& bound) {
  try {
    bound.runtime->checked(bound.op).executor().run(bound);
  } catch (...) {
    rethrow_naming(bound.op);
  }
}

void load_kernel(Device device, plan::Plan plan, size_t num_buffers) {
  const std::shared_ptr<Runtime> runtime = Runtime::of(device);
  std::vector<std::byte*> addresses(num_buffers);
  for (size_t i = 0; i < num_buffers; ++i)
    addresses[i] = std::bit_cast<std::byte*>((i + 1) << 40);  // only compared
  const std::shared_ptr<const CompiledPlan> compiled = runtime->executor().compile(std::move(plan));
  runtime->current_stream(device.index)->queue.prepare({"fuse", compiled, {}, addresses});
}

Executor::Executor(Runtime& runtime)
    : item_bytes(runtime.backend().is_discrete() ? 4 * kKiB : 64 * kKiB),
      runtime_(runtime),
      cache_(kPlanCacheBytes) {}

std::shared_ptr<const CompiledPlan> Executor::compile(plan::Plan plan) {
  auto compiled = std::make_shared<CompiledPlan>(std::move(plan));
  compiled->program = runtime_.backend().compile(compiled->plan);
  return compiled;
}

std::shared_ptr<const CompiledPlan> Executor::compile_for(const Call& call, plan::Plan plan,
                                                          std::span<const plan::Place> places) {
  if (is_on_one_device(call.buffers)) return compile(std::move(plan));
  const std::vector<bool> out_of_reach = out_of_reach_of(runtime_.backend(), call);
  auto compiled = std::make_shared<CompiledPlan>(std::move(plan));
  if (!runtime_.backend().is_discrete() || std::ranges::count(places, plan::kPageableHost) == 0) {
    compiled->schedule = compile_route(*call.crossing, compiled->plan, places, out_of_reach);
    return compiled;
  }
  for (const plan::Plan& chunk : plan::split_into_chunks(compiled->plan, places, chunk_bytes)) {
    compiled->chunks.push_back(compile_route(*call.crossing, chunk, places, out_of_reach));
  }
  return compiled;
}

CompiledSchedule Executor::compile(plan::Schedule schedule) {
  CompiledSchedule compiled{.steps = std::move(schedule.steps),
                            .scratch = std::move(schedule.scratch),
                            .phases = std::move(schedule.phases)};
  compiled.plans.resize(schedule.plans.size());
  compiled.waits.resize(compiled.steps.size());
  for (const plan::Step& step : compiled.steps) {
    const auto* const run = std::get_if<plan::RunPlan>(&step.action);
    if (run == nullptr) continue;
    Executor& runner = plan::is_host(step.runs_on) ? Runtime::cpu().executor() : *this;
    for (const int i : {run->plan, run->non_temporal_plan.value_or(run->plan)}) {
      if (!compiled.plans[i]) compiled.plans[i] = runner.compile(std::move(schedule.plans[i]));
    }
  }
  return compiled;
}

CompiledSchedule Executor::compile_route(const Crossing& crossing, const plan::Plan& plan,
                                         std::span<const plan::Place> places,
                                         std::vector<bool> out_of_reach) {
  const bool is_discrete = runtime_.backend().is_discrete();
  plan::RouteOptions options{.topology = crossing.topology,
                             .num_links = crossing.num_links,
                             .stages_uploads = is_discrete || (crossing.non_blocking &&
                                                               upholds(Safeguard::kStagePageable)),
                             .stages_downloads = is_discrete,
                             .out_of_reach = std::move(out_of_reach)};
  for (const plan::Place place : places) {
    if (std::ranges::find(options.order, place) == options.order.end()) {
      options.order.push_back(place);
    }
  }
  const auto reaches = [&](plan::Place a, plan::Place b) {
    return runtime_.backend().can_access_peer(a, b);
  };
  CompiledSchedule compiled = compile(plan::plan_route(plan, places, reaches, options));
  plan_waits(compiled, places);
  return compiled;
}

std::shared_ptr<const CompiledPlan> Executor::cached(const Call& call, PlanKey& key,
                                                     FunctionRef<plan::Plan()> make_plan) {
  std::vector<plan::Place> places;
  if (runtime_.is_asynchronous()) {
    if (!is_on_one_device(call.buffers)) {
      places = places_of(runtime_.backend(), call);
      const std::vector<bool> out_of_reach = out_of_reach_of(runtime_.backend(), call);
      for (size_t i = 0; i < places.size(); ++i) key.add(2 * places[i] + (out_of_reach[i] ? 1 : 0));
      key.add(call.crossing->non_blocking ? 1 : 0).add(call.crossing->num_links);
      key.add(static_cast<int64_t>(call.crossing->topology));
    }
    key.add(std::ssize(places));
  }
  std::shared_ptr<const CompiledPlan> compiled = cache_.find(key);
  if (!compiled) {
    compiled = compile_for(call, make_plan(), places);
    cache_.insert(key, compiled);
  }
  if (compiled->needs_fp64 && runtime_.is_asynchronous()) check_fp64(call);
  return compiled;
}

void Executor::check_fp64(const Call& call) {
  for (const Tensor* tensor : call.buffers.tensors) {
    if (tensor->device() != Device() && !runtime_.backend().has_fp64(tensor->device().index)) {
      fail<DeviceError>(
          "{}: {} has no fp64; it copies float64 and complex128, but cannot cast or reduce them",
          call.op, to_string(tensor->device()));
    }
  }
}

void Executor::admit_foreign(std::string_view op, const Storage& storage) {
  check_intact(op, storage);
  if (storage.device == Device()) return;
  storage.foreign->record_stream(runtime_.current_stream(storage.device.index)->queue.handle());
}

void Executor::run(const Call& call, const std::shared_ptr<const CompiledPlan>& compiled) {
  const Hazards hazards = find_hazards(call.op, compiled->plan, call.buffers);
  if (hazards.is_identity) return;
  if (!hazards.endangered.empty()) {
    run(*bind_checked(call, compiled, hazards));
    return;
  }
  const std::span<const Tensor* const> tensors = call.buffers.tensors;
  SmallBuffer<std::byte*> addresses(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    addresses[i] = static_cast<std::byte*>(tensors[i]->data_ptr());
  }
  const Launch launch{call.op, compiled, tensors, addresses.span()};
  if (!runtime_.is_asynchronous()) {
    for (const Tensor* tensor : tensors) admit(call.op, *tensor);
    enqueue(launch, /*non_blocking=*/false);
    return;
  }
  FrameworkStreams streams(runtime_, tensors);
  for (const Tensor* tensor : tensors) admit(call.op, *tensor);
  enqueue(launch, call.crossing != nullptr && call.crossing->non_blocking);
  streams.join();
}

std::shared_ptr<const BoundPlan> Executor::bind(
    const Call& call, const std::shared_ptr<const CompiledPlan>& compiled) {
  return bind_checked(call, compiled, find_hazards(call.op, compiled->plan, call.buffers));
}

std::shared_ptr<const BoundPlan> Executor::bind_checked(
    const Call& call, const std::shared_ptr<const CompiledPlan>& compiled, const Hazards& hazards) {
  auto bound = std::make_shared<BoundPlan>(
      BoundPlan{.op = std::string(call.op),
                .runtime = runtime_.shared_from_this(),
                .non_blocking = call.crossing != nullptr && call.crossing->non_blocking});
  bound->tensors.reserve(call.buffers.tensors.size());
  for (const Tensor* tensor : call.buffers.tensors) {
    bound->pointers.push_back(&bound->tensors.emplace_back(*tensor));
    bound->addresses.push_back(static_cast<std::byte*>(tensor->data_ptr()));
  }
  if (hazards.is_identity) return bound;
  if (hazards.endangered.empty() || !upholds(Safeguard::kStageOverlap)) {
    bound->phases = {compiled};
    return bound;
  }
  std::vector<plan::Place> places = places_of(runtime_.backend(), call);
  plan::StagedPlan staged = plan::stage(compiled->plan, hazards.endangered, places);
  for (const plan::ScratchBuffer& buffer : staged.scratch) places.push_back(buffer.place);
  bound->phases = {compile_for(call, std::move(staged.to_scratch), places),
                   compile_for(call, std::move(staged.to_outputs), places)};
  bound->scratch = std::move(staged.scratch);
  return bound;
}

}  // namespace restride::runtime
