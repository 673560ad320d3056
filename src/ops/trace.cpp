#include "ops/trace.h"

#include <atomic>
#include <map>
#include <numeric>
#include <utility>

#include "core/check.h"
#include "core/shape.h"
#include "core/small_buffer.h"
#include "core/system/process_wide.h"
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

struct PlanId {
  int64_t value;

  static int64_t size_bytes() { return 128; }
};

int64_t id_of(const plan::Plan& plan) {
  static std::atomic<int64_t> last{0};
  runtime::PlanKey key;
  for (const plan::Move& move : plan.moves()) {
    key.add(move.dst.buffer).add(move.dst.offset_bytes).add(std::ssize(move.sources));
    for (const int64_t word : plan::value_key(move)) key.add(word);
  }
  auto& known = process_wide([] { return runtime::LruCache<PlanId>(4 * kMiB); });
  if (const std::shared_ptr<const PlanId> id = known.find(key)) return id->value;
  const auto id = std::make_shared<const PlanId>(PlanId{++last});
  known.insert(std::move(key), id);
  return id->value;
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
  pass.id = id_of(pass.plan);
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

void check_devices(std::string_view op, Device device, std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    RESTRIDE_CHECK(tensor.device() == device,
                   "{}: tensors are on {} and {}; they must share a device", op, to_string(device),
                   to_string(tensor.device()));
  }
}

Traced::State& root_of(const Traced& value) {
  Traced::State* state = value.state().get();
  while (state->viewed) state = state->viewed.get();
  return *state;
}

/// Adds the results to the trace and their targets to the list. `next` numbers their tensors.
void place_results(const TraceCall& call, const std::vector<Traced>& results, int& next,
                   Trace& trace, std::vector<plan::LoweringTarget>& targets) {
  std::map<const Traced::State*, int> viewers;
  std::map<const Traced::State*, int> numbers;
  for (const Traced& result : results) {
    Traced::State& root = root_of(result);
    if (!call.out.empty() || root.input >= 0 || ++viewers[&root] != 2) continue;
    trace.shared.push_back({root.layout, root.dtype});
    targets.push_back({root.node, {numbers[&root] = next++, root.layout}, root.dtype, true});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Traced::State& result = *results[i].state();
    const int number = next++;
    trace.inner_extent = std::gcd(
        trace.inner_extent, result.current()->inner_extent.value_or(product(result.node->shape)));
    const auto shared = numbers.find(&root_of(results[i]));
    if (!call.out.empty()) {
      // Rounded as a new result would be, and then cast.
      targets.push_back({plan::graph::cast(result.node, result.dtype, /*rounds=*/true),
                         whole_of(number, call.out[i]), call.out[i].dtype()});
      trace.results.emplace_back();
    } else if (result.input >= 0 || shared != numbers.end()) {
      trace.results.push_back(
          {result.layout, result.dtype, result.input >= 0 ? result.input : shared->second});
    } else {
      trace.results.push_back(
          {result.keeps_layout ? result.layout : Layout::contiguous(result.node->shape),
           result.dtype});
      targets.push_back({result.node, {number, trace.results.back().layout}, result.dtype, true});
    }
  }
}

Tensor view_in(const Tensor& whole, const Layout& layout, DType dtype) {
  const int64_t start_bytes = whole.layout().offset() * itemsize(whole.dtype());
  RESTRIDE_CHECK(start_bytes % itemsize(dtype) == 0,
                 "view_as_complex: the offset is {}; it must be even", whole.layout().offset());
  return {whole.storage(),
          Layout(layout.shape(), layout.strides(), start_bytes / itemsize(dtype) + layout.offset()),
          dtype};
}

void check_writes_show(std::string_view op, const Trace& trace, std::span<const Tensor> tensors) {
  std::vector<int> numbers = trace.written;
  for (int i = 0; i < std::ssize(trace.uses); ++i) {
    if (trace.uses[i].first_write == INT64_MAX) numbers.push_back(i);
  }
  std::vector<const Tensor*> buffers;
  buffers.reserve(numbers.size());
  for (const int number : numbers) buffers.push_back(&tensors[number]);
  runtime::find_overlaps({buffers, trace.written.size()}, [&](size_t written, size_t other) {
    const TensorUse use = trace.uses[numbers[other]];
    RESTRIDE_CHECK(
        use.first_write == INT64_MAX && use.last_use < trace.uses[numbers[written]].first_write,
        "{}: the function writes to input {} and then uses another tensor that shares its memory; "
        "pass one tensor, and take the views inside the function",
        op, numbers[written]);
  });
}

}  // namespace

Trace make_trace(const TraceCall& call, TraceFunction function) {
  RESTRIDE_CHECK(!call.inputs.empty(), "{}: got no tensor; give at least one", call.op);
  const Device device = call.inputs[0].device();
  check_devices(call.op, device, call.inputs);
  check_devices(call.op, device, call.out);
  const int num_inputs = static_cast<int>(call.inputs.size());
  const auto tracer = std::make_shared<Tracer>(Tracer{device, num_inputs});
  std::vector<Traced> inputs;
  inputs.reserve(num_inputs);
  for (int i = 0; i < num_inputs; ++i)
    inputs.push_back(make_traced_input(tracer, i, call.inputs[i]));
  const std::vector<Argument> returned = function(inputs);
  std::vector<Traced> results;
  results.reserve(returned.size());
  for (const Argument& value : returned)
    results.push_back(to_traced(call.op, tracer_of(call.op, {inputs[0], value}), value));
  check_out(call, results);
  check_devices(call.op, device, tracer->captured);

  Trace trace;
  trace.captured = std::exchange(tracer->captured, {});
  tracer->captured_at.clear();
  trace.uses = tracer->uses;
  const int first_written = num_inputs + static_cast<int>(trace.captured.size());
  int next = first_written;
  std::vector<plan::LoweringTarget> targets;
  for (int i = 0; i < num_inputs; ++i) {
    if (trace.uses[i].first_write == INT64_MAX) continue;
    trace.written.push_back(i);
    targets.push_back(
        {inputs[i].state()->node, whole_of(next++, call.inputs[i]), inputs[i].dtype()});
  }
  place_results(call, results, next, trace, targets);
  // Copying an input to `out` uses it, but viewing it does not.
  if (!call.out.empty()) trace.uses = tracer->uses;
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

int64_t Trace::size_bytes() const {
  int64_t bytes = 0;
  for (const Pass& pass : passes) bytes += pass.plan.size_bytes();
  return std::max(bytes, kLeastTraceBytes);
}

TraceCache::TraceCache() : traces_(kCacheBytes) {}

std::shared_ptr<const Trace> TraceCache::get(runtime::PlanKey& key, const TraceCall& call,
                                             TraceFunction function) {
  key.add(std::ssize(call.inputs));
  for (const std::span<const Tensor> tensors : {call.inputs, call.out}) {
    for (const Tensor& tensor : tensors)
      key.add(tensor.layout(), tensor.dtype()).add(tensor.device());
  }
  // Captured tensors end with their simulation.
  if (!call.inputs.empty()) key.add(static_cast<int64_t>(call.inputs[0].storage()->runtime_id));
  if (std::shared_ptr<const Trace> known = traces_.find(key)) return known;
  runtime::PlanKey kept = key;  // the function may run ops, which reuse the thread's key
  auto trace = std::make_shared<const Trace>(make_trace(call, function));
  traces_.insert(std::move(kept), trace);
  return trace;
}

std::vector<Tensor> tensors_of(const Trace& trace, const TraceCall& call,
                               FunctionRef<Tensor(const Layout&, DType)> allocate) {
  std::vector<Tensor> tensors;
  tensors.reserve(call.inputs.size() + trace.captured.size() + trace.written.size() +
                  trace.shared.size() + trace.results.size() + trace.temporaries.size());
  tensors.insert(tensors.end(), call.inputs.begin(), call.inputs.end());
  tensors.insert(tensors.end(), trace.captured.begin(), trace.captured.end());
  for (const int input : trace.written) tensors.push_back(call.inputs[input]);
  for (const Trace::Result& value : trace.shared)
    tensors.push_back(allocate(value.layout, value.dtype));
  tensors.insert(tensors.end(), call.out.begin(), call.out.end());
  for (size_t i = 0; i < trace.results.size() && call.out.empty(); ++i) {
    const auto& [layout, dtype, viewed] = trace.results[i];
    tensors.push_back(viewed < 0 ? allocate(layout, dtype)
                                 : view_in(tensors[viewed], layout, dtype));
  }
  for (const plan::Temporary& temporary : trace.temporaries) {
    tensors.push_back(allocate(Layout::contiguous(temporary.shape), temporary.dtype));
  }
  return tensors;
}

std::vector<Tensor> run_trace(const Trace& trace, const TraceCall& call) {
  std::vector<Tensor> tensors = tensors_of(trace, call, [&](const Layout& layout, DType dtype) {
    return runtime::new_strided_result(call.op, layout, dtype, call.inputs[0]);
  });
  if (!trace.written.empty()) check_writes_show(call.op, trace, tensors);
  for (const Trace::Pass& pass : trace.passes) {
    SmallBuffer<const Tensor*> buffers(pass.tensors.size());
    for (size_t i = 0; i < pass.tensors.size(); ++i) buffers[i] = &tensors[pass.tensors[i]];
    runtime::execute({call.op, {buffers.span(), pass.num_outputs}},
                     runtime::PlanKey::begin(runtime::PlanKind::kTraced).add(pass.id),
                     [&] { return pass.plan; });
  }
  tensors.erase(tensors.end() - std::ssize(trace.temporaries), tensors.end());
  tensors.erase(tensors.begin(), tensors.end() - std::ssize(trace.results));
  return tensors;
}

}  // namespace restride::ops
