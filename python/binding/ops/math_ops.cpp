#include "binding/ops/math_ops.h"

#include <algorithm>
#include <utility>

#include "binding/ops/results.h"
#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/interop.h"
#include "core/numbers/pointwise_traits.h"
#include "core/shape.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;
using Handles = std::initializer_list<nb::handle>;

constexpr int64_t kManyElements = 1 << 20;

bool is_operand(nb::handle object) {
  return is_traced(object) || PyNumber_Check(object.ptr()) != 0 || is_tensor(object);
}

Argument to_argument(std::string_view op, nb::handle object, Use use) {
  if (is_traced(object)) return nb::cast<Traced>(object);
  if (PyBool_Check(object.ptr()) != 0) return object.is(Py_True);
  if (PyFloat_Check(object.ptr()) == 0 && PyLong_Check(object.ptr()) == 0) {
    if (is_tensor(object)) return to_tensor(op, object, use);
    if (PyNumber_Check(object.ptr()) == 0)
      wrong_type(op, "an operand", object, "a tensor or a number");
    // NumPy's scalars count as Python's numbers.
    if (nb::hasattr(object, "item") && nb::isinstance<nb::bool_>(object.attr("item")())) {
      return nb::bool_(object).is(Py_True);
    }
  }
  return to_scalar(op, object);
}

/// A guide to whether the work is worth releasing the GIL for.
int64_t elements_of(const std::vector<Argument>& operands) {
  Dims shape;
  for (const Argument& operand : operands) {
    const auto* tensor = std::get_if<Tensor>(&operand.value);
    if (tensor == nullptr || tensor->ndim() == 0) continue;
    if (!shape.empty() && shape != tensor->shape()) return kManyElements;
    shape = tensor->shape();
  }
  return product(shape);
}

nb::object apply_directly(Pointwise op, Handles objects, nb::handle out) {
  const std::string_view name = to_string(op);
  const bool traces = std::ranges::any_of(objects, is_traced);
  std::vector<Argument> operands;
  operands.reserve(objects.size());
  nb::handle like;
  for (const nb::handle object : objects) {
    const Argument& operand =
        operands.emplace_back(to_argument(name, object, traces ? Use::kKeep : Use::kRead));
    if (!like && std::holds_alternative<Tensor>(operand.value)) like = object;
  }
  if (traces) return give_traced(name, traced::apply(op, operands), out);
  return produce(name, like, out, elements_of(operands),
                 [&](const Tensor* target) { return restride::apply(op, operands, {target}); });
}

nb::object apply_op(Pointwise op, Handles objects, nb::handle out = nb::none()) {
  const auto compute = [&] { return apply_directly(op, objects, out); };
  if (std::ranges::any_of(objects, is_traced)) return compute();
  const nb::handle* const x = objects.begin();
  if (objects.size() == 1) return unless_recorded(to_string(op), compute, x[0], out);
  if (objects.size() == 2) return unless_recorded(to_string(op), compute, x[0], x[1], out);
  return unless_recorded(to_string(op), compute, x[0], x[1], x[2], out);
}

nb::object apply_in_place_op(Pointwise op, Handles objects) {
  const nb::handle self = *objects.begin();
  std::vector<Argument> operands;
  for (const nb::handle object : objects) {
    operands.push_back(
        to_argument(to_string(op), object, is_traced(self) ? Use::kKeep : Use::kRead));
  }
  {
    const ReleaseGil released(is_traced(self) ? 0 : elements_of(operands));
    apply_in_place(op, operands);
  }
  return nb::borrow(self);
}

/// For an op of one tensor. `prepare` converts the other arguments, and gives a function that takes
/// a Tensor or a Traced. It comes second, since converting a symbolic size would fix it.
template <class Prepare, class... Args>
nb::object on_either(std::string_view op, const Prepare& prepare, nb::handle x,
                     const Args&... others) {
  if (is_traced(x)) return nb::cast(prepare()(nb::cast<const Traced&>(x)));
  const auto run = [&] {
    const Tensor input = to_tensor(op, x, Use::kRead);
    const auto compute = prepare();
    return Origin(x).give(without_gil([&] { return compute(input); }));
  };
  return unless_recorded(op, run, x, others...);
}

Dims optional_dims(std::string_view op, nb::handle dims) {
  return dims.is_none() ? Dims() : to_dims(op, "a dimension", dims);
}

ArrayResult roll_op(ArrayArg x, IntsArg shifts, IntsArg dims) {
  const auto prepare = [&] {
    return [by = to_dims("roll", "a shift", shifts), along = optional_dims("roll", dims)](
               const auto& input) { return roll(input, by, along); };
  };
  return on_either("roll", prepare, x, shifts, dims);
}

ArrayResult repeat_op(ArrayArg x, const nb::args& counts) {
  const auto prepare = [&] {
    return
        [times = spread_dims("repeat", counts)](const auto& input) { return repeat(input, times); };
  };
  return on_either("repeat", prepare, x,
                   counts.size() == 1 ? nb::handle(counts[0]) : nb::handle(counts));
}

ArrayResult pixel_shuffle_op(ArrayArg x, int64_t factor) {
  const auto prepare = [&] {
    return [=](const auto& input) { return pixel_shuffle(input, factor); };
  };
  return on_either("pixel_shuffle", prepare, x, nb::int_(factor));
}

ArrayResult stack_op(ArraysArg xs, IntArg dim, ArrayArg out) {
  const int64_t d = to_int("stack", "dim", dim);
  const nb::tuple items = to_tensor_items("stack", "xs", xs);
  if (has_traced(items))
    return give_traced("stack", traced::stack(to_traced_arguments("stack", items), d), out);
  const auto run = [&] {
    return produce_from_list("stack", items, out, [&](const auto& tensors, OutOptions options) {
      return stack(tensors, d, options);
    });
  };
  return unless_recorded("stack", run, items, dim, out);
}

/// Calls `define(name, function, doc)` for each reduction but the variance.
template <class Define>
void for_each_reduction(const Define& define) {
  const auto add = [&](const char* name, auto reduce, const char* doc) {
    const auto function = [=](ArrayArg x, IntsArg dim, bool keepdim) -> ArrayResult {
      const auto prepare = [&] {
        return [=, dims = optional_dims(name, dim)](const auto& input) {
          return reduce(input, dims, keepdim);
        };
      };
      return on_either(name, prepare, x, dim, nb::bool_(keepdim));
    };
    define(name, function, doc);
  };
  add(
      "sum", [](const auto&... all) { return sum(all...); },
      "Sums along dim, or over all. Integers and bools give int64.");
  add("mean", [](const auto&... all) { return mean(all...); }, "The mean along dim, or of all.");
  add(
      "amax", [](const auto&... all) { return amax(all...); },
      "The greatest along dim, or of all. It is NaN if any is.");
  add(
      "amin", [](const auto&... all) { return amin(all...); },
      "The least along dim, or of all. It is NaN if any is.");
}

ArrayResult var_op(ArrayArg x, IntsArg dim, bool keepdim, double correction) {
  const auto prepare = [&] {
    return [=, dims = optional_dims("var", dim)](const auto& input) {
      return var(input, dims, keepdim, correction);
    };
  };
  return on_either("var", prepare, x, dim, nb::bool_(keepdim), nb::float_(correction));
}

constexpr const char* kRollDoc =
    "Shifts elements along dims, wrapping around. Without dims, it shifts the flattened tensor.";
constexpr const char* kRepeatDoc = "Tiles the tensor, with a count for each dimension.";
constexpr const char* kVarDoc =
    "The variance along dim, or of all. It divides by the count less the correction.";

std::string describe(Pointwise op, std::string_view more = "") {
  const PointwiseTraits traits = traits_of(op);
  return fmt::format("{}, element by element.{}{}{}", traits.description, more,
                     traits.arity > 1 ? " Operands broadcast and promote as in PyTorch." : "",
                     traits.needs_floats ? " Integers give float32." : "");
}

template <class Function, class... Extra>
void add_method(nb::handle type, const std::string& name, Function function,
                const Extra&... extra) {
  nb::cpp_function_def(std::move(function), nb::scope(type), nb::name(name.c_str()),
                       nb::is_method(), extra...);
}

void add_operators(nb::handle type, Pointwise op) {
  const std::string name(traits_of(op).python_operator);
  const auto add = [&](const std::string& prefix, auto compute) {
    add_method(
        type, "__" + prefix + name + "__",
        [compute](nb::handle self, nb::handle other) -> SelfResult {
          return is_operand(other) ? compute(self, other) : nb::borrow(Py_NotImplemented);
        },
        "other"_a.none());
  };
  add("", [op](nb::handle self, nb::handle other) { return apply_op(op, {self, other}); });
  if (traits_of(op).compares) return;
  add("r", [op](nb::handle self, nb::handle other) { return apply_op(op, {other, self}); });
  add("i",
      [op](nb::handle self, nb::handle other) { return apply_in_place_op(op, {self, other}); });
}

}  // namespace

bool is_traced(nb::handle object) {
  static const nb::handle kType = nb::type<Traced>();
  return object.type().is(kType);
}

bool has_traced(const nb::tuple& objects) {
  return std::any_of(objects.begin(), objects.end(), is_traced);  // NOLINT(modernize-use-ranges)
}

Argument to_traced_argument(std::string_view op, nb::handle object) {
  return to_argument(op, object, Use::kKeep);
}

std::vector<Argument> to_traced_arguments(std::string_view op, const nb::tuple& objects) {
  std::vector<Argument> arguments;
  for (const nb::handle object : objects) arguments.push_back(to_traced_argument(op, object));
  return arguments;
}

nb::object give_traced(std::string_view op, const Traced& result, nb::handle out) {
  if (out.is_none()) return nb::cast(result, nb::rv_policy::copy);
  RESTRIDE_CHECK(
      is_traced(out),
      "{}: a traced value cannot be written to a tensor that is not an input of its function", op);
  const auto& target = nb::cast<const Traced&>(out);
  check_out_shape(op, target.shape(), result.shape());
  target.copy_(result);
  return nb::borrow(out);
}

void bind_math_methods(nb::handle type) {
  for (int i = 0; i < kNumPointwise; ++i) {
    const auto op = static_cast<Pointwise>(i);
    if (op == Pointwise::kWhere) continue;
    const PointwiseTraits traits = traits_of(op);
    const std::string name = traits.name;
    const std::string doc = describe(op, " x is this tensor.");
    const std::string in_place = fmt::format("Does {} in place, and returns this tensor.", name);
    if (traits.arity == 1) {
      const auto apply = [op](nb::handle self) -> SelfResult { return apply_op(op, {self}); };
      add_method(type, name, apply, doc.c_str());
      add_method(
          type, name + "_",
          [op](nb::handle self) -> SelfResult { return apply_in_place_op(op, {self}); },
          in_place.c_str());
      if (traits.python_operator != nullptr)
        add_method(type, fmt::format("__{}__", traits.python_operator), apply);
      continue;
    }
    add_method(
        type, name,
        [op](nb::handle self, nb::handle other) -> SelfResult {
          return apply_op(op, {self, other});
        },
        "other"_a, doc.c_str());
    add_method(
        type, name + "_",
        [op](nb::handle self, nb::handle other) -> SelfResult {
          return apply_in_place_op(op, {self, other});
        },
        "other"_a, in_place.c_str());
    if (traits.python_operator != nullptr) add_operators(type, op);
  }
  add_method(
      type, "where",
      [](nb::handle self, nb::handle condition, nb::handle other) -> SelfResult {
        return apply_op(Pointwise::kWhere, {condition, self, other});
      },
      "condition"_a, "other"_a, describe(Pointwise::kWhere, " x is this tensor.").c_str());
  add_method(
      type, "roll",
      [](nb::handle self, IntsArg shifts, IntsArg dims) -> SelfResult {
        return roll_op(self, shifts, dims);
      },
      "shifts"_a, "dims"_a = nb::none(), kRollDoc);
  add_method(
      type, "repeat",
      [](nb::handle self, const nb::args& counts) -> SelfResult { return repeat_op(self, counts); },
      kRepeatDoc);
  for_each_reduction([&](const char* name, auto function, const char* doc) {
    add_method(
        type, name,
        [function](nb::handle self, IntsArg dim, bool keepdim) -> SelfResult {
          return function(self, dim, keepdim);
        },
        "dim"_a = nb::none(), "keepdim"_a = false, doc);
  });
  add_method(
      type, "var",
      [](nb::handle self, IntsArg dim, bool keepdim, double correction) -> SelfResult {
        return var_op(self, dim, keepdim, correction);
      },
      "dim"_a = nb::none(), nb::kw_only(), "keepdim"_a = false, "correction"_a = 1, kVarDoc);
}

void bind_math(nb::module_& module) {
  for (int i = 0; i < kNumPointwise; ++i) {
    const auto op = static_cast<Pointwise>(i);
    if (arity(op) == 1) {
      module.def(
          traits_of(op).name,
          [op](ArrayArg x, ArrayArg out) -> ArrayResult { return apply_op(op, {x}, out); }, "x"_a,
          "out"_a = nb::none(), describe(op).c_str());
    } else if (arity(op) == 2) {
      module.def(
          traits_of(op).name,
          [op](nb::handle x, nb::handle other, nb::handle out) {
            return apply_op(op, {x, other}, out);
          },
          "x"_a, "other"_a, "out"_a = nb::none(), describe(op).c_str());
    }
  }
  module.def(
      "where",
      [](nb::handle condition, nb::handle x, nb::handle other, nb::handle out) {
        return apply_op(Pointwise::kWhere, {condition, x, other}, out);
      },
      "condition"_a, "x"_a, "other"_a, "out"_a = nb::none(), describe(Pointwise::kWhere).c_str());
  module.def("stack", stack_op, "xs"_a, "dim"_a = 0, "out"_a = nb::none(),
             "Joins tensors along a new dimension.");
  module.def("roll", roll_op, "x"_a, "shifts"_a, "dims"_a = nb::none(), kRollDoc);
  module.def("repeat", repeat_op, kRepeatDoc);
  module.def("pixel_shuffle", pixel_shuffle_op, "x"_a, "factor"_a,
             "Moves channels into squares of factor by factor pixels.");
  for_each_reduction([&](const char* name, auto function, const char* doc) {
    module.def(name, function, "x"_a, "dim"_a = nb::none(), "keepdim"_a = false, doc);
  });
  module.def("var", var_op, "x"_a, "dim"_a = nb::none(), nb::kw_only(), "keepdim"_a = false,
             "correction"_a = 1, kVarDoc);
}

}  // namespace restride::python
