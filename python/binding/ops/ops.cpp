#include "restride/ops/ops.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "binding/ops/math_ops.h"
#include "binding/ops/results.h"
#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/interop.h"
#include "core/text.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

nb::object copy_directly(ArrayArg dst, nb::handle src, bool non_blocking) {
  if (is_traced(dst)) {
    nb::cast<const Traced&>(dst).copy_(to_traced_argument("copy", src));
    return nb::borrow(dst);
  }
  const bool had_devices = runtime::Runtime::has_devices();
  const Tensor source = to_tensor("copy", src, Use::kRead);
  const Tensor target = to_tensor("copy", dst, Use::kWrite);
  // The target has started CUDA, and the source was viewed without its owner.
  if (!had_devices && runtime::Runtime::has_devices()) return copy_directly(dst, src, non_blocking);
  {
    const ReleaseGil released(target.numel());
    copy(target, source, non_blocking);
  }
  return nb::borrow(dst);
}

ArrayResult copy_op(ArrayArg dst, nb::handle src, bool non_blocking) {
  const auto run = [&] { return copy_directly(dst, src, non_blocking); };
  return is_traced(dst) ? run() : unless_recorded("copy", run, dst, src, nb::bool_(non_blocking));
}

ArrayResult contiguous_op(ArrayArg x, nb::handle dtype, ArrayArg out) {
  const std::optional<DType> wanted =
      dtype.is_none() ? std::nullopt : std::optional(to_dtype(dtype));
  if (is_traced(x)) {
    const auto& value = nb::cast<const Traced&>(x);
    return give_traced("contiguous", value.to(wanted.value_or(value.dtype())).clone(), out);
  }
  const auto run = [&] {
    const Tensor input = to_tensor("contiguous", x, Use::kRead);
    return produce("contiguous", x, out, input.numel(),
                   [&](const Tensor* target) { return contiguous(input, {wanted, target}); });
  };
  return unless_recorded("contiguous", run, x, dtype, out);
}

/// Nothing for a constant.
std::optional<PadMode> to_pad_mode(std::string_view mode) {
  if (mode == "constant") return std::nullopt;
  if (mode == "reflect") return PadMode::kReflect;
  if (mode == "replicate") return PadMode::kReplicate;
  RESTRIDE_CHECK(mode == "circular",
                 "pad: the mode is {}; it must be 'constant', 'reflect', 'replicate' or 'circular'",
                 quote(mode));
  return PadMode::kCircular;
}

ArrayResult pad_op(ArrayArg x, IntsArg pad_amounts, nb::handle value, ArrayArg out,
                   const nb::str& mode_name) {
  const std::optional<PadMode> mode = to_pad_mode(mode_name.c_str());
  const Scalar border = value.is_none() ? Scalar(0) : to_scalar("pad", value);
  RESTRIDE_CHECK(!mode || value.is_none() || value.equal(nb::int_(0)),
                 "pad: got a value with the mode '{}'; only 'constant' takes one",
                 mode_name.c_str());
  if (is_traced(x)) {
    const auto& input = nb::cast<const Traced&>(x);
    const std::vector<int64_t> amounts = to_ints("pad", "the amounts", pad_amounts);
    return give_traced("pad", mode ? pad(input, amounts, *mode) : pad(input, amounts, border), out);
  }
  // An iterator's items must outlast a first attempt.
  const nb::tuple items = to_items("pad", "the amounts", pad_amounts);
  const auto run = [&] {
    const Tensor input = to_tensor("pad", x, Use::kRead);
    const std::vector<int64_t> amounts = to_ints("pad", "the amounts", items);
    int64_t elements = input.numel();  // only a guide, so it may saturate
    for (const int64_t amount : amounts)
      elements =
          std::min<int64_t>(elements + 1, 1 << 20) * (1 + std::clamp<int64_t>(amount, 0, 1 << 20));
    return produce("pad", x, out, elements, [&](const Tensor* target) {
      return mode ? pad(input, amounts, *mode, {target}) : pad(input, amounts, {border, target});
    });
  };
  return unless_recorded("pad", run, x, items, value, out, mode_name);
}

template <class View>
ArrayResult view_op(std::string_view op, ArrayArg x, const View& view) {
  if (is_traced(x)) return nb::cast(view(nb::cast<const Traced&>(x)));
  return unless_recorded(op, [&] { return Origin(x).give(view(to_tensor(op, x, Use::kKeep))); }, x);
}

}  // namespace

void bind_ops(nb::module_& module) {
  module.def("copy", copy_op, "dst"_a, "src"_a, "non_blocking"_a = false,
             "Copies src, broadcast and cast, into dst and returns dst. They may overlap.");
  module.def("contiguous", contiguous_op, "x"_a, "dtype"_a = nb::none(), "out"_a = nb::none(),
             "A row-major copy of x.");
  module.def(
      "pad", pad_op, "x"_a, "pad"_a, "value"_a.none() = 0, "out"_a = nb::none(), nb::kw_only(),
      "mode"_a = "constant",
      "Pads by (before, after) pairs, from the last dimension outward. Negative amounts crop. "
      "The other modes are 'reflect', 'replicate' and 'circular'.");
  module.def(
      "cat",
      [](ArraysArg xs, IntArg dim, ArrayArg out) -> ArrayResult {
        const int64_t d = to_int("cat", "dim", dim);
        const nb::tuple items = to_tensor_items("cat", "xs", xs);
        if (has_traced(items))
          return give_traced("cat", traced::cat(to_traced_arguments("cat", items), d), out);
        const auto run = [&] {
          return produce_from_list("cat", items, out, [&](const auto& tensors, OutOptions options) {
            return cat(tensors, d, options);
          });
        };
        return unless_recorded("cat", run, items, dim, out);
      },
      "xs"_a, "dim"_a = 0, "out"_a = nb::none(), "Joins tensors along a dimension.");
  module.def(
      "reduce",
      [](ArraysArg xs, ReductionArg op, ArrayArg out) -> ArrayResult {
        const Reduction reduction = to_reduction("reduce", op);
        return produce_from_list("reduce", to_tensor_items("reduce", "xs", xs), out,
                                 [&](const auto& tensors, OutOptions options) {
                                   return reduce(tensors, reduction, options);
                                 });
      },
      "xs"_a, "op"_a = "sum", "out"_a = nb::none(),
      "Combines tensors of one shape and dtype, in order, in one pass.");
  module.def(
      "view_as_real",
      [](ArrayArg x) {
        return view_op("view_as_real", x, [](const auto& t) { return view_as_real(t); });
      },
      "x"_a, "A complex tensor as reals, with a last dimension of 2.");
  module.def(
      "view_as_complex",
      [](ArrayArg x) {
        return view_op("view_as_complex", x, [](const auto& t) { return view_as_complex(t); });
      },
      "x"_a, "Reals whose last dimension is 2, as complex numbers.");
}

}  // namespace restride::python
