#include "distributed/collect.h"

#include "core/small_buffer.h"
#include "distributed/communicator.h"
#include "distributed/deadlock.h"
#include "distributed/stand_ins.h"
#include "distributed/work.h"
#include "runtime/device/runtime.h"
#include "runtime/interop/framework.h"

namespace restride::distributed {
namespace {

using Kind = Collective::Kind;
using Form = Collective::Form;

/// Runs `work`. If that fails on this rank's arguments, the others are told.
template <class Work>
auto or_refuse(Communicator& communicator, const Collective& call, bool is_on_device,
               const Work& work) {
  try {
    return work();
  } catch (...) {
    communicator.refuse(call.name(), {{call.describe()}}, is_on_device);
  }
}

/// From the input to the output, if their storages meet. With their layouts, that settles how they
/// overlap.
int64_t distance_if_near(const Collective& call) {
  if (call.inputs.empty() || call.outputs.empty()) return INT64_MIN;
  const auto span_of = [](const Tensor& tensor) {
    const auto begin = reinterpret_cast<int64_t>(tensor.storage()->data);
    return Interval{begin, begin + tensor.storage()->size_bytes};
  };
  const Tensor& x = call.inputs[0];
  const Tensor& out = call.outputs[0];
  if (call.form == Form::kLists || intersect(span_of(x), span_of(out)).empty()) return INT64_MIN;
  const int64_t distance =
      reinterpret_cast<int64_t>(out.data_ptr()) - reinterpret_cast<int64_t>(x.data_ptr());
  return distance == 0 || runtime::may_overlap(x, out) ? distance : INT64_MIN;
}

/// Each word shows in a small call's time, so the first says which defaults are left out.
const runtime::PlanKey& key_of(const Collective& call, std::optional<Device> device,
                               const std::vector<bool>& endangered) {
  const std::optional<double> factor = call.op.factor();
  const bool has_indices = call.root != 0 || call.split_dim != 0 || call.concat_dim != 0;
  const bool has_sizes = !call.split_sizes.empty() || !call.concat_sizes.empty();
  runtime::PlanKey& key = runtime::PlanKey::begin(runtime::PlanKind::kCollective);
  key.add(static_cast<int>(call.kind) << 16 | static_cast<int>(call.form) << 12 |
          static_cast<int>(call.op.op()) << 4 | (has_sizes ? 8 : 0) | (has_indices ? 4 : 0) |
          (factor ? 2 : 0) | (device ? 1 : 0));
  if (device) key.add(*device);
  if (factor) key.add(std::bit_cast<int64_t>(*factor));
  if (has_indices) key.add(call.root).add(call.split_dim).add(call.concat_dim);
  if (has_sizes) {
    for (const std::span<const int64_t> sizes : {call.split_sizes, call.concat_sizes}) {
      key.add(std::ssize(sizes));
      for (const int64_t size : sizes) key.add(size);
    }
  }
  if (call.form == Form::kLists) key.add(endangered);
  key.add(distance_if_near(call));
  key.add(std::ssize(call.outputs));
  for (const Tensor& out : call.outputs) key.add(out.layout(), out.dtype()).add(out.read_only());
  for (const Tensor& x : call.inputs) key.add(x.layout(), x.dtype());
  return key;
}

std::shared_ptr<const PreparedCall> prepared(Communicator& communicator, const Collective& call,
                                             std::optional<Device> device) {
  std::vector<bool> endangered;
  if (call.form == Form::kLists) {
    std::vector<const Tensor*> tensors = runtime::pointers_to(call.outputs);
    for (const Tensor& x : call.inputs) tensors.push_back(&x);
    endangered =
        runtime::find_hazards(call.name(), plan::Plan(), {tensors, call.outputs.size()}).endangered;
  }
  const runtime::PlanKey& key = key_of(call, device, endangered);
  if (auto found = communicator.cache().find(key)) return found;

  CollectivePlan plan = plan_collective(call, communicator.peers(), device.has_value(),
                                        communicator.has_native_collectives(device));
  Signature signature{{call.describe()}};
  if (call.has_own_shapes()) signature.add_shapes(plan.exchange, communicator.peers().size());
  const size_t num_tensors = call.inputs.size() + call.outputs.size() + (plan.new_result ? 1 : 0);
  auto result = std::make_shared<PreparedCall>(communicator.prepare(
      std::move(signature), std::move(plan.exchange),
      {static_cast<int>(num_tensors), call.form == Form::kLists ? endangered : plan.endangered},
      device));
  result->new_result = plan.new_result;
  communicator.cache().insert(key, result);
  return result;
}

std::vector<Tensor> tensors_of(std::span<const Tensor> outputs, std::span<const Tensor> inputs) {
  std::vector<Tensor> tensors(outputs.begin(), outputs.end());
  tensors.insert(tensors.end(), inputs.begin(), inputs.end());
  return tensors;
}

/// `call` with these tensors, which are its outputs and then its inputs.
Collective with_tensors(Collective call, std::span<const Tensor> tensors) {
  call.outputs = tensors.first(call.outputs.size());
  call.inputs = tensors.last(call.inputs.size());
  return call;
}

Tensor result_of(const Collective& call) {
  if (!call.outputs.empty()) return call.outputs[0];
  return call.kind == Kind::kBroadcast ? call.inputs[0] : no_result();
}

/// A call whose tensors are as its transport needs them, with its plan and its new result.
class ReadyCall {
 public:
  ReadyCall(Communicator& communicator, const Collective& call, std::optional<Device> device)
      : communicator_(communicator), call_(call) {
    or_refuse(communicator, call, device.has_value(), [&] {
      plan_ = prepared(communicator, call, device);
      if (!plan_->new_result) return;
      const Tensor& x = call.inputs[0];
      fresh_ = runtime::new_result(call.name(), *plan_->new_result, x.dtype(), x.device(), x);
    });
  }

  Tensor run() && {
    SmallBuffer<const Tensor*> tensors(outputs().size() + call_.inputs.size());
    size_t count = 0;
    for (const Tensor& out : outputs()) tensors[count++] = &out;
    for (const Tensor& x : call_.inputs) tensors[count++] = &x;
    communicator_.run(call_.name(), plan_, tensors.span());
    return fresh_ ? std::move(*fresh_) : result_of(call_);
  }

  /// On the group's own stream.
  DeviceCall enqueue() const {
    const auto work = std::make_shared<runtime::AsyncWork>(tensors_of(outputs(), call_.inputs));
    work->enqueue(communicator_.streams().on(*plan_->device), [&](std::span<const Tensor> views) {
      communicator_.run(call_.name(), plan_, runtime::pointers_to(views));
    });
    return {
        .work = work, .result = fresh_ ? *fresh_ : result_of(call_), .is_new = fresh_.has_value()};
  }

 private:
  std::span<const Tensor> outputs() const {
    return fresh_ ? std::span(&*fresh_, 1) : call_.outputs;
  }

  Communicator& communicator_;
  const Collective& call_;
  std::shared_ptr<const PreparedCall> plan_;
  std::optional<Tensor> fresh_;
};

bool needs_flattening(const Collective& call) {
  const auto is_flat = [](const Tensor& tensor) { return tensor.ndim() == 1; };
  return call.is_flat &&
         !(std::ranges::all_of(call.inputs, is_flat) && std::ranges::all_of(call.outputs, is_flat));
}

Tensor result_on(Device device, std::string_view op, const Tensor& result, const Tensor& like) {
  if (device == result.device() || result.storage() == no_result().storage()) return result;
  return runtime::new_result(op, result.shape(), result.dtype(), device, like).copy_(result);
}

/// A row for each rank: its piece's dtype, device type, number of dimensions and shape.
constexpr int64_t kShapeWords = 3 + kMaxDims;

/// Gets the call that the preface has completed.
using Sequel = FunctionRef<void(const Collective& call)>;

void preface_scatter(Communicator& communicator, Collective call, Sequel sequel) {
  const int size = communicator.peers().size();
  std::vector<int64_t> rows;
  std::array<int64_t, kShapeWords> row{};
  const Tensor own = Tensor::wrap(row.data(), {kShapeWords}, DType::kInt64);
  Collective preface{
      .kind = call.kind, .outputs = {&own, 1}, .root = call.root, .form = Form::kPreface};
  std::optional<Tensor> table;
  if (call.root == communicator.peers().rank()) {
    for (const plan::Part& piece :
         or_refuse(communicator, preface, false, [&] { return split_input(call, size); })) {
      row = {static_cast<int64_t>(piece.at.dtype),
             static_cast<int64_t>(call.sample().device().type), piece.shape.size()};
      std::ranges::copy(piece.shape, row.begin() + 3);
      rows.insert(rows.end(), row.begin(), row.end());
    }
    table = Tensor::wrap(rows.data(), {std::ssize(rows)}, DType::kInt64);
    preface.inputs = {&*table, 1};
  }
  ReadyCall(communicator, preface, std::nullopt).run();
  std::optional<Tensor> fresh;
  if (call.outputs.empty() && call.inputs.empty()) {
    try {
      fresh = empty(
          Dims(std::span(row).subspan(3, row[2])), static_cast<DType>(row[0]),
          call.result_device.value_or(Device{static_cast<DeviceType>(row[1]), Device::kCurrent}));
    } catch (...) {
      communicator.refuse(call.name(), {{"no memory for its piece"}}, /*is_on_device=*/false);
    }
    call.outputs = {&*fresh, 1};
  }
  sequel(call);
}

void preface_all_to_all(Communicator& communicator, Collective call, Sequel sequel) {
  const int size = communicator.peers().size();
  std::vector<int64_t> sent(size);
  std::vector<int64_t> received(size);
  const Tensor in = Tensor::wrap(sent.data(), {size}, DType::kInt64);
  const Tensor out = Tensor::wrap(received.data(), {size}, DType::kInt64);
  const Collective preface{
      .kind = call.kind, .inputs = {&in, 1}, .outputs = {&out, 1}, .form = Form::kPreface};
  or_refuse(communicator, preface, false, [&] {
    const int dim = wrap_dim(call.name(), call.concat_dim, call.sample().ndim());
    std::ranges::transform(split_input(call, size), sent.begin(),
                           [&](const plan::Part& piece) { return piece.shape[dim]; });
  });
  ReadyCall(communicator, preface, std::nullopt).run();
  call.concat_sizes = received;
  call.form = Form::kUneven;
  sequel(call);
}

/// The host waits for the other ranks, also for a call on a device.
void after_preface(Communicator& communicator, Collective call, Sequel sequel) {
  const GroupLock lock(call.name(), communicator);
  call.needs_preface = false;
  (call.kind == Kind::kScatter ? preface_scatter : preface_all_to_all)(communicator, call, sequel);
}

Tensor collect_with_stand_ins(Communicator& communicator, const Collective& call,
                              std::optional<Device> device) {
  std::optional<GroupLock> lock;
  if (!device) lock.emplace(call.name(), communicator);
  const StandIns stand_ins = or_refuse(communicator, call, device.has_value(), [&] {
    return StandIns(call.name(), call.inputs, call.outputs, {!device, call.is_flat});
  });
  const Collective ready = with_tensors(call, stand_ins.all());
  Tensor result = ReadyCall(communicator, ready, device).run();
  stand_ins.finish();
  if (!call.outputs.empty() || call.inputs.empty() || call.kind == Kind::kBroadcast) {
    return result_of(call);
  }
  return result_on(call.sample().device(), call.name(), result, call.sample());
}

Work start_on_host(Communicator& communicator, const Collective& call) {
  std::vector<int64_t> sizes(call.split_sizes.begin(), call.split_sizes.end());
  sizes.insert(sizes.end(), call.concat_sizes.begin(), call.concat_sizes.end());
  // A rank that has no tensor for a scatter learns only from the preface where the root's is.
  const bool may_launch = call.needs_preface && call.inputs.empty() && call.outputs.empty();
  std::vector<Tensor> tensors = tensors_of(call.outputs, call.inputs);
  // These give the job the caller's current devices, and the group's streams on them.
  for (const runtime::BackendEntry& entry : runtime::backend_table()) {
    const auto runtime = may_launch ? runtime::Runtime::find_started(entry.type) : nullptr;
    if (runtime && runtime->is_asynchronous() && runtime->is_usable()) {
      tensors.push_back(empty({0}, DType::kUInt8, {entry.type, Device::kCurrent}));
    }
  }
  Watchdog::Marks marks;
  if (call.kind == Kind::kBarrier) marks = communicator.watchdog().marks();
  return start_in_background(
      call.name(), communicator, std::move(tensors),
      [&communicator, call, sizes = std::move(sizes), marks = std::move(marks),
       launch =
           may_launch ? communicator.expect_late_launch() : nullptr](std::span<const Tensor> kept) {
        Collective own = with_tensors(call, kept);
        own.split_sizes = std::span(sizes).first(call.split_sizes.size());
        own.concat_sizes = std::span(sizes).last(call.concat_sizes.size());
        communicator.watchdog().wait_for(marks);
        Tensor result = call.kind == Kind::kBarrier ? ReadyCall(communicator, own, {}).run()
                                                    : collect_now(communicator, own);
        if (launch && result.device() != Device()) runtime::working_stream(result).synchronize();
        for (const Tensor& out : own.outputs) {
          if (out.storage()->is_abandoned()) runtime::fail_lost_result(call.name());
        }
        return result;
      });
}

Work start_on_device(Communicator& communicator, const Collective& call, Device device) {
  DeviceCall enqueued;
  if (needs_flattening(call)) {
    enqueued = {std::make_shared<runtime::AsyncWork>(tensors_of(call.outputs, call.inputs)),
                {},
                result_of(call)};
    enqueued.work->enqueue(communicator.streams().on(device), [&](std::span<const Tensor> views) {
      collect_with_stand_ins(communicator, with_tensors(call, views), device);
    });
  } else {
    enqueued = ReadyCall(communicator, call, device).enqueue();
  }
  return Work(pending_on_device(call.name(), communicator, std::move(enqueued)));
}

Work start_or_throw(Communicator& communicator, const Collective& call) {
  if (!call.needs_preface) {
    const std::optional<Device> device =
        communicator.reached_device(call.name(), call.inputs, call.outputs);
    if (device) return start_on_device(communicator, call, *device);
    // After a preface, the other ranks are here and the queue is this thread's.
    if (!communicator.queue().is_held()) return start_on_host(communicator, call);
    return Work(
        pending_on_device(call.name(), communicator, {.result = collect_now(communicator, call)}));
  }
  const bool has_tensors = !call.inputs.empty() || !call.outputs.empty();
  if (!communicator.may_reach(has_tensors ? call.sample().device()
                                          : call.result_device.value_or(Device()))) {
    return start_on_host(communicator, call);
  }
  std::optional<Work> work;
  after_preface(communicator, call,
                [&](const Collective& whole) { work = start_or_throw(communicator, whole); });
  return *work;
}

}  // namespace

Tensor collect_now(Communicator& communicator, const Collective& call) {
  note_group_call(call.name(), communicator.queue());
  if (call.needs_preface) {
    std::optional<Tensor> result;
    after_preface(communicator, call,
                  [&](const Collective& whole) { result = collect_now(communicator, whole); });
    return *result;
  }
  if (communicator.peers().has_forked()) communicator.check_usable(call.name());
  if (call.kind == Kind::kBarrier && runtime::Runtime::has_devices()) {
    communicator.watchdog().wait_for(communicator.watchdog().marks());
  }
  const std::optional<Device> device =
      communicator.reached_device(call.name(), call.inputs, call.outputs);
  const auto is_on_host = [](const Tensor& tensor) { return tensor.storage()->device == Device(); };
  const bool is_in_reach =
      device || !runtime::Runtime::has_devices() ||
      (!runtime::find_observer() && std::ranges::all_of(call.inputs, is_on_host) &&
       std::ranges::all_of(call.outputs, is_on_host));
  return is_in_reach && !needs_flattening(call)
             ? ReadyCall(communicator, call, device).run()
             : collect_with_stand_ins(communicator, call, device);
}

Work start(Communicator& communicator, const Collective& call) {
  note_group_call(call.name(), communicator.queue());
  communicator.check_usable(call.name());
  try {
    return start_or_throw(communicator, call);
  } catch (const std::logic_error&) {
    return failed_work(std::current_exception());
  } catch (const MismatchError&) {
    return failed_work(std::current_exception());
  }
}

}  // namespace restride::distributed
