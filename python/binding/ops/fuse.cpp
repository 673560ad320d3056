#include <nanobind/stl/vector.h>

#include <tuple>

#include "binding/ops/math_ops.h"
#include "binding/ops/views.h"
#include "binding/runtime/interop/interop.h"
#include "binding/runtime/interop/torch/torch_tensors.h"
#include "ops/trace.h"
#include "runtime/device/thread_pool.h"
#include "runtime/exec/executor.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

/// A Trace, for Python's tensors.
class TraceOfCall {
 public:
  /// `function` takes a list of Traced, and gives a sequence of results.
  TraceOfCall(nb::handle function, const nb::tuple& inputs, const nb::tuple& out) {
    const Call call(inputs, out, Use::kRead);
    for (const std::span<const Tensor> tensors : {call.get().inputs, call.get().out}) {
      for (const Tensor& tensor : tensors) kinds_.push_back(kind_of(tensor));
    }
    trace_ = ops::make_trace(call.get(), [&](const std::vector<Traced>& traced) {
      return to_traced_arguments(kOp, nb::tuple(function(traced)));
    });
  }

  Explanation explain(const nb::tuple& inputs, const nb::tuple& out) const {
    return ops::explain_trace(trace_, checked(Call(inputs, out, Use::kRead)).get());
  }

  /// Empty if there is an `out`.
  nb::list run(const nb::tuple& inputs, const nb::tuple& out) const {
    Call call = checked(Call(inputs, out, Use::kWrite));
    for (const int input : trace_.written)
      call.inputs[input] = to_tensor(kOp, inputs[input], Use::kWrite);
    const auto is_input = [&](int number) { return 0 <= number && number < std::ssize(inputs); };
    for (const ops::Trace::Result& result : trace_.results) {
      if (is_input(result.viewed))
        call.inputs[result.viewed] = to_tensor(kOp, inputs[result.viewed], Use::kKeep);
    }
    const std::vector<Tensor> results = [&] {
      const ReleaseGil released(trace_.bytes_written + call.inputs[0].numel());
      return ops::run_trace(trace_, call.get());
    }();
    nb::list items;
    if (!call.out.empty()) return items;
    const Origin origin(inputs[0]);
    for (const Tensor& result : results) items.append(origin.give(result));
    return items;
  }

  /// For a call between PyTorch's own ops.
  nb::list run_in_graph(const nb::tuple& inputs) const {
    const runtime::OpenMpScope scope;
    return run(inputs, nb::tuple());
  }

  void load_kernels(nb::handle where) const {
    const Device device = to_device(where);
    const ReleaseGil released;
    for (const ops::Trace::Pass& pass : trace_.passes)
      runtime::load_kernel(device, pass.plan, pass.tensors.size());
  }

  /// Equal for traces that run the same plans on the same tensors.
  std::vector<int64_t> fingerprint() const {
    std::vector<int64_t> words;
    for (const ops::Trace::Pass& pass : trace_.passes) {
      words.push_back(-pass.id);
      words.insert(words.end(), pass.tensors.begin(), pass.tensors.end());
    }
    return words;
  }

 private:
  static constexpr std::string_view kOp = "fuse";

  struct Call {
    Call(const nb::tuple& given, const nb::tuple& places, Use use_of_out)
        : inputs(to_tensors(kOp, given, Use::kRead)), out(to_tensors(kOp, places, use_of_out)) {}

    ops::TraceCall get() const { return {kOp, inputs, out}; }

    std::vector<Tensor> inputs;
    std::vector<Tensor> out;
  };
  using Kind = std::tuple<Dims, Dims, DType>;

  static Kind kind_of(const Tensor& tensor) {
    return {tensor.shape(), tensor.strides(), tensor.dtype()};
  }

  /// Another thread may have resized a tensor since this trace was looked up.
  Call checked(Call call) const {
    bool fits = kinds_.size() == call.inputs.size() + call.out.size();
    for (size_t i = 0; fits && i < kinds_.size(); ++i) {
      const Tensor& tensor =
          i < call.inputs.size() ? call.inputs[i] : call.out[i - call.inputs.size()];
      fits = kinds_[i] ==
             std::tuple(std::cref(tensor.shape()), std::cref(tensor.strides()), tensor.dtype());
    }
    RESTRIDE_CHECK(fits, "fuse: a tensor changed its shape, strides or dtype during the call");
    return call;
  }

  ops::Trace trace_;
  std::vector<Kind> kinds_;
};

/// All that a trace depends on of these tensors. It is quicker than viewing them.
nb::bytes signature(const nb::tuple& tensors) {
  std::vector<int64_t> words;
  words.reserve(12 * tensors.size());
  const auto add = [&](const Dims& shape, const Dims& strides) {
    words.push_back(shape.size() << 8 | strides.size());
    words.insert(words.end(), shape.begin(), shape.end());
    words.insert(words.end(), strides.begin(), strides.end());
  };
  for (const nb::handle object : tensors) {
    if (!is_torch(object)) {
      RESTRIDE_CHECK(
          !is_traced(object) && !nb::hasattr(object.type(), "_stands_for_an_array"),
          "fuse: a traced value was kept from another call; it exists only inside its own");
      const Tensor tensor = to_tensor("fuse", object, Use::kRead);
      add(tensor.shape(), tensor.strides());
      words.insert(words.end(), {static_cast<int64_t>(tensor.device().type), tensor.device().index,
                                 static_cast<int64_t>(tensor.dtype()), -1});
      continue;
    }
    const TorchPlace place = place_of(object).value_or(TorchPlace());
    add(place.shape, place.strides);
    words.insert(words.end(), place.device_and_dtype.begin(), place.device_and_dtype.end());
    words.push_back(requires_grad(object) ? 1 : 0);
  }
  return nb::bytes(words.data(), words.size() * sizeof(int64_t));
}

nb::object write(nb::pointer_and_handle<Traced> self, nb::handle value) {
  self.p->copy_(to_traced_argument("copy", value));
  return nb::borrow(self.h);
}

void bind_traced(nb::module_& module) {
  nb::class_<Traced> type(module, "Traced", nb::is_final(),
                          "A tensor inside a fused function. It has no values yet.");
  // For `isinstance`. Setting the attribute would change the class's own class.
  const nb::object poses =
      nb::module_::import_("builtins").attr("property")(nb::cpp_function([](nb::handle /*self*/) {
        return nb::type<Tensor>();
      }));
  PyDict_SetItemString(reinterpret_cast<PyTypeObject*>(type.ptr())->tp_dict, "__class__",
                       poses.ptr());
  bind_shared_views(type);
  bind_math_methods(type);
  type.def("reshape",
           [](const Traced& t, const nb::args& shape) {
             return t.reshape(spread_dims("reshape", shape));
           })
      .def("clone", &Traced::clone)
      .def("_cast", [](const Traced& t, nb::handle dtype) { return t.to(to_dtype(dtype)); })
      .def("_promoted", [](const Traced& t,
                           std::string_view dtype) { return ops::promoted(t, parse_dtype(dtype)); })
      .def("_lazy_view", ops::lazy_view)
      .def("_assume_strides",
           [](const Traced& t, IntsArg strides) {
             return ops::assume_strides(t, to_dims("fuse", "the strides", strides));
           })
      .def("_with_strides",
           [](const Traced& t, IntsArg strides) {
             return t.with_strides(to_dims("fuse", "the strides", strides));
           })
      .def("_as_strided",
           [](const Traced& t, IntsArg shape, IntsArg strides, int64_t offset) {
             return t.as_strided(to_dims("as_strided", "the shape", shape),
                                 to_dims("as_strided", "the strides", strides), offset);
           })
      .def("_full",
           [](const Traced& t, IntsArg shape, nb::handle value, std::string_view dtype) {
             return traced::full(t, to_dims("full", "the shape", shape), to_scalar("full", value),
                                 parse_dtype(dtype));
           })
      .def("_arange", traced::arange)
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
  nb::class_<TraceOfCall>(internal, "Trace")
      .def(nb::init<nb::handle, const nb::tuple&, const nb::tuple&>())
      .def("run", &TraceOfCall::run)
      .def("run_in_graph", &TraceOfCall::run_in_graph)
      .def("load_kernels", &TraceOfCall::load_kernels)
      .def("explain", &TraceOfCall::explain)
      .def("fingerprint", &TraceOfCall::fingerprint);
  internal.def("signature", signature);
  internal.def("annotated", [](Explanation explanation, std::string_view note) {
    explanation.text.append("\n").append(note);
    return explanation;
  });
  bind_state_guard(internal);
}

}  // namespace restride::python
