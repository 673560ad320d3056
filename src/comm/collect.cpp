#include "comm/collect.h"

#include "comm/communicator.h"
#include "comm/pending_call.h"
#include "comm/working_copies.h"
#include "core/small_buffer.h"
#include "runtime/lender.h"
#include "runtime/runtime.h"

namespace restride {
namespace {

using Kind = Collective::Kind;
using Form = Collective::Form;

/// Runs `work`. If that fails on this rank's arguments, the others are told.
template <class Work>
auto or_refuse(Communicator& communicator, const Collective& call, bool uses_fabric,
               const Work& work) {
  try {
    return work();
  } catch (...) {
    communicator.refuse(call.name(), {{call.describe()}}, uses_fabric);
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
  return distance == 0 || may_overlap(x, out) ? distance : INT64_MIN;
}

std::shared_ptr<const PreparedCall> prepared(Communicator& communicator, const Collective& call,
                                             bool uses_fabric) {
  PlanKey& key = PlanKey::begin(PlanKind::kCollective);
  key.add(static_cast<int>(call.kind) << 16 | static_cast<int>(call.form) << 12 |
          static_cast<int>(call.op.op()) << 4 | (call.op.factor() ? 2 : 0) | (uses_fabric ? 1 : 0));
  key.add(std::bit_cast<int64_t>(call.op.factor().value_or(1)));
  key.add(call.root).add(call.split_dim).add(call.concat_dim).add(distance_if_near(call));
  for (const std::span<const int64_t> sizes : {call.split_sizes, call.concat_sizes}) {
    key.add(std::ssize(sizes));
    for (const int64_t size : sizes) key.add(size);
  }
  key.add(std::ssize(call.outputs));
  for (const Tensor& out : call.outputs) key.add(out.layout(), out.dtype()).add(out.read_only());
  for (const Tensor& x : call.inputs) key.add(x.layout(), x.dtype());
  if (auto found = communicator.cache().find(key)) return found;

  const Peers& peers = communicator.peers();
  CollectivePlan plan = plan_collective(call, peers.roster().hosts, peers.rank());
  Terms terms{{call.describe()}};
  if (call.has_own_shapes()) terms.add_streams(plan.exchange, peers.size());
  const bool is_native = uses_fabric && DeviceExchange::is_native(call, peers.size());
  // A fabric would write a piece that it is still sending.
  plan.needs_copy_of_input |=
      uses_fabric && call.kind == Kind::kAllToAll && plan.exchange[0].is_in_place;
  if (is_native || plan.needs_copy_of_input) plan.exchange.clear();
  const size_t num_tensors = call.inputs.size() + call.outputs.size() + (plan.new_result ? 1 : 0);
  auto result = std::make_shared<PreparedCall>(communicator.prepare(
      std::move(terms), plan.exchange, static_cast<int>(num_tensors), uses_fabric));
  result->new_result = plan.new_result;
  result->needs_copy_of_input = plan.needs_copy_of_input;
  result->is_native = is_native;
  communicator.cache().insert(key, result);
  return result;
}

/// The tensors are all in host memory, or all in reach of the fabric.
Tensor collect_in_reach(Communicator& communicator, const Collective& call, bool uses_fabric) {
  std::optional<Tensor> fresh;
  const auto plan = or_refuse(communicator, call, uses_fabric, [&] {
    auto found = prepared(communicator, call, uses_fabric);
    if (found->needs_copy_of_input) {
      fresh = call.inputs[0].clone();
    } else if (found->new_result) {
      const Tensor& x = call.inputs[0];
      fresh = new_result(call.name(), *found->new_result, x.dtype(), x.device(), x);
    }
    return found;
  });
  if (plan->needs_copy_of_input) {
    Collective apart = call;
    apart.inputs = {&*fresh, 1};
    return collect_in_reach(communicator, apart, uses_fabric);
  }
  const std::span<const Tensor> outputs = fresh ? std::span(&*fresh, 1) : call.outputs;
  if (plan->is_native) {
    communicator.run_native(call, *plan, outputs.empty() ? nullptr : outputs.data());
  } else {
    SmallBuffer<const Tensor*> tensors(outputs.size() + call.inputs.size());
    size_t count = 0;
    for (const Tensor& out : outputs) tensors[count++] = &out;
    for (const Tensor& x : call.inputs) tensors[count++] = &x;
    communicator.run(call.name(), *plan, tensors.span());
  }
  if (fresh) return std::move(*fresh);
  return outputs.empty() ? no_result() : outputs[0];
}

Tensor result_on(Device device, std::string_view op, const Tensor& result, const Tensor& like) {
  if (device == result.device() || result.storage() == no_result().storage()) return result;
  return new_result(op, result.shape(), result.dtype(), device, like).copy_(result);
}

/// A row for each rank: its piece's dtype, device type, number of dimensions and shape.
constexpr int64_t kShapeWords = 3 + kMaxDims;

Tensor scatter_after_preface(Communicator& communicator, Collective call,
                             std::optional<Device> device) {
  const int size = communicator.peers().size();
  std::vector<int64_t> rows;
  std::array<int64_t, kShapeWords> row{};
  const Tensor own = Tensor::wrap(row.data(), {kShapeWords}, DType::kInt64);
  Collective preface{
      .kind = call.kind, .outputs = {&own, 1}, .root = call.root, .form = Form::kPreface};
  std::optional<Tensor> table;
  if (call.root == communicator.peers().rank()) {
    for (const Parcel& piece :
         or_refuse(communicator, preface, false, [&] { return split_input(call, size); })) {
      row = {static_cast<int64_t>(piece.at.dtype),
             static_cast<int64_t>(call.sample().device().type), piece.shape.size()};
      std::ranges::copy(piece.shape, row.begin() + 3);
      rows.insert(rows.end(), row.begin(), row.end());
    }
    table = Tensor::wrap(rows.data(), {std::ssize(rows)}, DType::kInt64);
    preface.inputs = {&*table, 1};
  }
  collect_in_reach(communicator, preface, /*uses_fabric=*/false);
  std::optional<Tensor> fresh;
  if (call.outputs.empty() && call.inputs.empty()) {
    try {
      fresh = empty(Dims(std::span(row).subspan(3, row[2])), static_cast<DType>(row[0]),
                    device.value_or(Device{static_cast<DeviceType>(row[1]), Device::kCurrent}));
    } catch (...) {
      communicator.refuse(call.name(), {{"no memory for its piece"}}, /*uses_fabric=*/false);
    }
    call.outputs = {&*fresh, 1};
  }
  return collect_now(communicator, call);
}

Tensor all_to_all_after_preface(Communicator& communicator, Collective call) {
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
                           [&](const Parcel& piece) { return piece.shape[dim]; });
  });
  collect_in_reach(communicator, preface, /*uses_fabric=*/false);
  call.concat_sizes = received;
  call.form = Form::kUneven;
  return collect_now(communicator, call);
}

}  // namespace

Tensor collect_now(Communicator& communicator, const Collective& call) {
  const bool uses_fabric = communicator.reaches_by_fabric(call.name(), call.inputs, call.outputs);
  const auto is_on_host = [](const Tensor& tensor) { return tensor.storage()->device == Device(); };
  if (call.form != Form::kLists &&
      (uses_fabric || !Runtime::has_devices() ||
       (!find_observer() && std::ranges::all_of(call.inputs, is_on_host) &&
        std::ranges::all_of(call.outputs, is_on_host)))) {
    return collect_in_reach(communicator, call, uses_fabric);
  }
  const WorkingCopies copies = or_refuse(communicator, call, uses_fabric, [&] {
    return WorkingCopies(call.name(), call.inputs, call.outputs, uses_fabric);
  });
  Collective in_reach = call;
  in_reach.inputs = copies.inputs();
  in_reach.outputs = copies.outputs();
  Tensor result = collect_in_reach(communicator, in_reach, uses_fabric);
  copies.finish();
  if (!call.outputs.empty()) return call.outputs[0];
  if (call.inputs.empty()) return result;
  return result_on(call.sample().device(), call.name(), result, call.sample());
}

Tensor collect_after_preface(Communicator& communicator, const Collective& call,
                             std::optional<Device> device) {
  return call.kind == Kind::kScatter ? scatter_after_preface(communicator, call, device)
                                     : all_to_all_after_preface(communicator, call);
}

Work start(const std::shared_ptr<Communicator>& communicator, const Collective& call,
           Collector collector) {
  std::vector<Tensor> tensors(call.outputs.begin(), call.outputs.end());
  tensors.insert(tensors.end(), call.inputs.begin(), call.inputs.end());
  std::vector<int64_t> sizes(call.split_sizes.begin(), call.split_sizes.end());
  sizes.insert(sizes.end(), call.concat_sizes.begin(), call.concat_sizes.end());
  return start_collective(call.name(), communicator, std::move(tensors),
                          [&group = *communicator, call, sizes = std::move(sizes),
                           collector = std::move(collector)](std::span<const Tensor> kept) {
                            Collective own = call;
                            own.outputs = kept.first(call.outputs.size());
                            own.inputs = kept.last(call.inputs.size());
                            own.split_sizes = std::span(sizes).first(call.split_sizes.size());
                            own.concat_sizes = std::span(sizes).last(call.concat_sizes.size());
                            Tensor result = collector(group, own);
                            for (const Tensor& out : own.outputs) {
                              if (out.storage()->is_abandoned()) fail_lost_result(call.name());
                            }
                            return result;
                          });
}

}  // namespace restride
