#include "ops/trace.h"

#include <atomic>
#include <map>
#include <numeric>
#include <utility>

#include "core/check.h"
#include "core/shape.h"
#include "core/small_buffer.h"
#include "ops/traced_state.h"
#include "runtime/exec/executor.h"
#include "runtime/exec/hazards.h"
#include "runtime/interop/framework.h"

namespace restride::ops {
namespace {

constexpr int64_t kLeastTraceBytes = 64 * kKiB;
constexpr int64_t kCacheBytes = 256 * kLeastTraceBytes;

plan::BufferView whole_of(int buffer, const Tensor& tensor) {
  return {buffer, Layout(tensor.shape(), tensor.strides())};
}

/// Gives the moves' tensors the numbers of a plan's buffers.
Trace::Pass make_pass(std::vector<plan::Move> moves) {
  Trace::Pass pass;
  std::map<int, int> buffers;
  const auto renumber = [&](plan::Operand& operand) {
    const auto [entry, added] = buffers.emplace(operand.buffer, static_cast<int>(buffers.size()));
    if (added) pass.tensors.push_back(operand.buffer);
    operand.buffer = entry->second;
  };
  for (plan::Move& move : moves) renumber(move.dst);
  pass.num_outputs = pass.tensors.size();
  for (plan::Move& move : moves) std::ranges::for_each(move.sources, renumber);
  pass.plan = plan::Plan(std::move(moves));
  return pass;
}

/// A written input is a result like any other, but most of it may stay as it is.
void drop_unchanged_parts(std::vector<plan::Move>& moves, const std::vector<int>& written,
                          int first) {
  std::erase_if(moves, [&](const plan::Move& move) {
    const int which = move.dst.buffer - first;
    if (which >= std::ssize(written) || !move.is_plain_copy()) return false;
    plan::Operand same = move.dst;
    same.buffer = written[which];
    return move.sources[0] == same;
  });
}

void check_out(const TraceCall& call, const std::vector<Traced>& results) {
  if (call.out.empty()) return;
  RESTRIDE_CHECK(call.out.size() == results.size(), "{}: out has {} tensors; there are {} results",
                 call.op, call.out.size(), results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    check_out_shape(call.op, call.out[i].shape(), results[i].shape());
  }
}

Trace make_trace(const TraceCall& call, TraceFunction function) {
  const int num_inputs = static_cast<int>(call.inputs.size());
  const auto tracer = std::make_shared<Tracer>(Tracer{call.inputs[0].device(), num_inputs});
  std::vector<Traced> inputs;
  std::vector<plan::NodePtr> as_given;
  as_given.reserve(num_inputs);
  for (int i = 0; i < num_inputs; ++i) {
    as_given.push_back(
        inputs.emplace_back(make_traced_input(tracer, i, call.inputs[i])).state()->node);
  }
  const TracedResults returned = function(inputs);
  std::vector<Traced> results;
  results.reserve(returned.values.size());
  for (const Argument& value : returned.values) {
    results.push_back(to_traced(call.op, tracer_of(call.op, {inputs[0], value}), value));
  }
  check_out(call, results);

  static std::atomic<int64_t> last_id{0};
  Trace trace;
  trace.id = ++last_id;
  trace.packing = returned.packing;
  trace.is_stale = returned.is_stale;
  trace.captured = std::exchange(tracer->captured, {});
  trace.kept_apart.assign(tracer->used_after_write.begin(), tracer->used_after_write.end());
  const int first_written = num_inputs + static_cast<int>(trace.captured.size());
  int next = first_written;
  std::vector<plan::LoweringTarget> targets;
  for (int i = 0; i < num_inputs; ++i) {
    if (inputs[i].state()->node == as_given[i]) continue;
    trace.written.push_back(i);
    targets.push_back(
        {inputs[i].state()->node, whole_of(next++, call.inputs[i]), inputs[i].dtype()});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Traced::State& result = *results[i].state();
    const int number = next++;
    trace.inner_extent = std::gcd(
        trace.inner_extent, result.current()->inner_extent.value_or(product(result.node->shape)));
    if (!call.out.empty()) {
      // Rounded as a new result would be, and then cast.
      targets.push_back({plan::graph::cast(result.node, result.dtype, /*rounds=*/true),
                         whole_of(number, call.out[i]), call.out[i].dtype()});
      trace.results.emplace_back();
    } else if (result.input >= 0) {
      trace.results.push_back({result.layout, result.dtype, result.input});
    } else {
      trace.results.push_back({Layout::contiguous(result.node->shape), result.dtype});
      targets.push_back({result.node, {number, trace.results.back().layout}, result.dtype});
    }
  }
  plan::Lowered lowered = plan::lower(targets, next);
  drop_unchanged_parts(lowered.passes.back(), trace.written, first_written);
  for (std::vector<plan::Move>& moves : lowered.passes) {
    if (!moves.empty())
      trace.bytes_written +=
          trace.passes.emplace_back(make_pass(std::move(moves))).plan.bytes_written();
  }
  trace.temporaries = std::move(lowered.temporaries);
  return trace;
}

void check_devices(std::string_view op, Device device, std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    RESTRIDE_CHECK(tensor.device() == device,
                   "{}: tensors are on {} and {}; they must share a device", op, to_string(device),
                   to_string(tensor.device()));
  }
}

}  // namespace

int64_t Trace::size_bytes() const {
  int64_t bytes = 0;
  for (const Pass& pass : passes) bytes += pass.plan.size_bytes();
  return std::max(bytes, kLeastTraceBytes);
}

TraceCache::TraceCache() : traces_(kCacheBytes) {}

std::shared_ptr<const Trace> TraceCache::get(runtime::PlanKey& key, const TraceCall& call,
                                             TraceFunction function) {
  RESTRIDE_CHECK(!call.inputs.empty(), "{}: got no tensor; give at least one", call.op);
  const Device device = call.inputs[0].device();
  key.add(static_cast<int64_t>(device.type)).add(device.index).add(std::ssize(call.inputs));
  for (const std::span<const Tensor> tensors : {call.inputs, call.out}) {
    check_devices(call.op, device, tensors);
    for (const Tensor& tensor : tensors) key.add(tensor.layout(), tensor.dtype());
  }
  // Captured tensors end with their simulation.
  key.add(static_cast<int64_t>(call.inputs[0].storage()->runtime_id));
  std::shared_ptr<const Trace> known = traces_.find(key);
  if (known && !(known->is_stale && known->is_stale())) return known;
  runtime::PlanKey kept = key;  // the function may run ops, which reuse the thread's key
  auto trace = std::make_shared<const Trace>(make_trace(call, function));
  check_devices(call.op, device, trace->captured);
  traces_.insert(std::move(kept), trace);
  return trace;
}

std::vector<Tensor> tensors_of(const Trace& trace, const TraceCall& call,
                               FunctionRef<Tensor(const Dims&, DType)> allocate) {
  std::vector<Tensor> tensors;
  tensors.reserve(call.inputs.size() + trace.captured.size() + trace.written.size() +
                  trace.results.size() + trace.temporaries.size());
  tensors.insert(tensors.end(), call.inputs.begin(), call.inputs.end());
  tensors.insert(tensors.end(), trace.captured.begin(), trace.captured.end());
  for (const int input : trace.written) tensors.push_back(call.inputs[input]);
  tensors.insert(tensors.end(), call.out.begin(), call.out.end());
  for (size_t i = 0; i < trace.results.size() && call.out.empty(); ++i) {
    const auto& [layout, dtype, viewed] = trace.results[i];
    if (viewed < 0) {
      tensors.push_back(allocate(layout.shape(), dtype));
      continue;
    }
    const Tensor& input = call.inputs[viewed];
    tensors.emplace_back(
        input.storage(),
        Layout(layout.shape(), layout.strides(), input.layout().offset() + layout.offset()), dtype);
  }
  for (const plan::Temporary& temporary : trace.temporaries) {
    tensors.push_back(allocate(temporary.shape, temporary.dtype));
  }
  return tensors;
}

std::vector<Tensor> run_trace(const Trace& trace, const TraceCall& call) {
  std::vector<Tensor> tensors = tensors_of(trace, call, [&](const Dims& shape, DType dtype) {
    return runtime::new_result(call.op, shape, dtype, call.inputs[0].device(), call.inputs[0]);
  });
  for (const auto& [written, used] : trace.kept_apart) {
    RESTRIDE_CHECK(
        !runtime::may_overlap(tensors[written], tensors[used]),
        "{}: the function writes to input {} and then uses another tensor that shares its memory; "
        "pass one tensor, and take the views inside the function",
        call.op, written);
  }
  for (const Trace::Pass& pass : trace.passes) {
    SmallBuffer<const Tensor*> buffers(pass.tensors.size());
    for (size_t i = 0; i < pass.tensors.size(); ++i) buffers[i] = &tensors[pass.tensors[i]];
    runtime::execute({call.op, {buffers.span(), pass.num_outputs}},
                     runtime::PlanKey::begin(runtime::PlanKind::kTraced)
                         .add(trace.id)
                         .add(&pass - trace.passes.data()),
                     [&] { return pass.plan; });
  }
  tensors.erase(tensors.end() - std::ssize(trace.temporaries), tensors.end());
  tensors.erase(tensors.begin(), tensors.end() - std::ssize(trace.results));
  return tensors;
}

}  // namespace restride::ops
