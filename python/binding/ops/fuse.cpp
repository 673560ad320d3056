#include <nanobind/stl/vector.h>

#include <algorithm>

#include "binding/ops/math_ops.h"
#include "binding/ops/views.h"
#include "binding/runtime/interop/interop.h"
#include "binding/runtime/interop/torch/torch_tensors.h"
#include "ops/trace.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

enum Packing : uint8_t { kAlone, kTuple, kList, kNothing };

bool is_sequence(nb::handle value) {
  return nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value);
}

nb::tuple unpacked(nb::handle value) {
  if (value.is_none()) return {};
  return is_sequence(value) ? nb::tuple(value) : nb::make_tuple(value);
}

ops::TracedResults to_results(nb::handle returned) {
  const nb::tuple items = unpacked(returned);
  for (const nb::handle item : items) {
    if (!is_traced(item) && !is_tensor(item))
      wrong_type("fuse", "a result", item, "a tensor; return one, or a flat tuple or list");
  }
  Packing packing = returned.is_none() ? kNothing : kAlone;
  if (is_sequence(returned)) packing = nb::isinstance<nb::list>(returned) ? kList : kTuple;
  return {to_traced_arguments("fuse", items), packing};
}

ops::TracedResults trace(nb::handle function, const std::vector<Traced>& traced,
                         const nb::tuple& inputs) {
  Captures captures;
  ops::TracedResults results = to_results(function(traced, inputs));
  // A tensor that the function made for itself was never anyone else's.
  std::vector<std::pair<Followed, bool>> followed;
  followed.reserve(captures.tensors.size());
  for (const Followed& tensor : captures.tensors)
    followed.emplace_back(tensor, tensor.is_dropped());
  if (followed.empty()) return results;
  results.is_stale = [followed = std::move(followed)] {
    return std::ranges::any_of(followed, [](const auto& entry) {
      return entry.first.has_changed() || (entry.first.is_dropped() && !entry.second);
    });
  };
  return results;
}

/// One call of a fused function. `variant` stands for its arguments that are not tensors.
class FusedCall {
 public:
  FusedCall(std::string_view op, ops::TraceCache& cache, nb::handle function, int64_t variant,
            const nb::tuple& inputs, nb::handle out, Use use_of_out)
      : op_(op),
        objects_(inputs),
        inputs_(to_tensors(op, inputs, Use::kRead)),
        out_(to_tensors(op, unpacked(out), use_of_out)) {
    RESTRIDE_CHECK(out.is_none() || !out_.empty(),
                   "{}: out is empty; give a tensor for each result", op);
    // With gradients on, the function may capture a tensor that needs one, and must then be
    // refused.
    const int64_t records_gradients = torch_records_gradients() ? 1 : 0;
    trace_ = cache.get(
        runtime::PlanKey::begin(runtime::PlanKind::kTraced).add(variant).add(records_gradients),
        call(), [&](const std::vector<Traced>& traced) { return trace(function, traced, inputs); });
  }

  Explanation explain() const { return ops::explain_trace(*trace_, call()); }

  nb::object run(nb::handle out) {
    for (const int input : trace_->written)
      inputs_[input] = to_tensor(op_, objects_[input], Use::kWrite);
    for (const ops::Trace::Result& result : trace_->results) {
      if (result.viewed >= 0)
        inputs_[result.viewed] = to_tensor(op_, objects_[result.viewed], Use::kKeep);
    }
    const std::vector<Tensor> results = [&] {
      const ReleaseGil released(trace_->bytes_written);
      return ops::run_trace(*trace_, call());
    }();
    if (!out.is_none() || trace_->packing == kNothing) return nb::borrow(out);
    const Origin origin(objects_[0]);
    if (trace_->packing == kAlone) return origin.give(results[0]);
    nb::list items;
    for (const Tensor& result : results) items.append(origin.give(result));
    return trace_->packing == kList ? nb::object(items) : nb::tuple(items);
  }

 private:
  ops::TraceCall call() const { return {op_, inputs_, out_}; }

  std::string_view op_;
  nb::tuple objects_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> out_;
  std::shared_ptr<const ops::Trace> trace_;
};

nb::object write(nb::pointer_and_handle<Traced> self, nb::handle value) {
  self.p->copy_(to_traced_argument("copy", value));
  return nb::borrow(self.h);
}

void bind_traced(nb::module_& module) {
  nb::class_<Traced> type(module, "Traced", nb::is_final(),
                          "A tensor inside a fused function. It has no values yet.");
  bind_shared_views(type);
  bind_math_methods(type);
  type.def("reshape",
           [](const Traced& t, const nb::args& shape) {
             return t.reshape(spread_dims("reshape", shape));
           })
      .def("clone", &Traced::clone)
      .def("_cast", [](const Traced& t, nb::handle dtype) { return t.to(to_dtype(dtype)); })
      .def("copy_", write, "src"_a)
      .def("fill_", write, "value"_a)
      .def(
          "__setitem__",
          [](const Traced& t, nb::handle key, nb::handle value) {
            index(t, key).copy_(to_traced_argument("copy", value));
          },
          "key"_a.none(), "value"_a);
}

}  // namespace

void bind_fuse(nb::module_& module, nb::module_& internal) {
  bind_traced(internal);
  nb::class_<Explanation>(module, "Explanation", "How a fused function runs. Print it.")
      .def_ro("passes", &Explanation::passes,
              "How many times it goes over memory: 1 if all of it is fused.")
      .def_ro("moves", &Explanation::moves, "The boxes that it writes, in all passes.")
      .def_ro("launches", &Explanation::launches, "The kernel launches that a GPU needs for it.")
      .def_ro("bytes", &Explanation::bytes, "The bytes that it reads and writes.")
      .def_ro("inner_extent", &Explanation::inner_extent,
              "The elements that are consecutive in all inputs and results.")
      .def_ro("widths", &Explanation::widths,
              "For each move, the elements per aligned access of the destination and each source.")
      .def("__repr__", [](const Explanation& explanation) { return explanation.text; });
  nb::class_<ops::TraceCache>(internal, "TraceCache")
      .def(nb::init<>())
      .def(
          "run",
          [](ops::TraceCache& cache, nb::handle function, int64_t variant, const nb::tuple& inputs,
             nb::handle out) {
            return FusedCall("fuse", cache, function, variant, inputs, out, Use::kWrite).run(out);
          },
          "function"_a, "variant"_a, "inputs"_a, "out"_a.none())
      .def(
          "explain",
          [](ops::TraceCache& cache, nb::handle function, int64_t variant, const nb::tuple& inputs,
             nb::handle out) {
            return FusedCall("explain", cache, function, variant, inputs, out, Use::kRead)
                .explain();
          },
          "function"_a, "variant"_a, "inputs"_a, "out"_a.none());
}

}  // namespace restride::python
