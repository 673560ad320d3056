// Arithmetic, cat and pad, on restride's kernels. PyTorch allocates the results of the functional
// and in-place forms, and then calls the out= form.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/constant_pad_nd_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/empty.h>

#include "kernels.h"

namespace restride::shim {
namespace {

bool is_beside(const at::Tensor& x, const at::Tensor& out) {
  return is_plain(x) && x.device() == out.device();
}

/// The output must have the result's shape and dtype already.
bool pointwise(std::string_view op, Arguments inputs, const at::Tensor& out) {
  if (!is_plain(out)) return false;
  std::array<View, 2> views;
  std::array<Term, 2> terms;
  at::native::ResultTypeState types;
  bool has_own_dtype = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& x = inputs[i].toTensor();
    types = at::native::update_result_type_state(x, types);
    if (x.unsafeGetTensorImpl()->is_wrapped_number() && x.is_cpu()) {
      const std::optional<Number> number = number_of(x.item());
      if (!number) return false;
      terms[i].number = *number;
      continue;
    }
    if (!is_beside(x, out)) return false;
    at::assert_no_partial_overlap(out, x);
    has_own_dtype |= x.scalar_type() == out.scalar_type();
    terms[i].tensor = &(views[i] = view_of(x));
  }
  // Otherwise the result might depend on PyTorch's default dtype.
  return has_own_dtype && at::native::result_type(types) == out.scalar_type() &&
         bridge().apply(op, {terms.data(), inputs.size()}, view_of(out));
}

/// With another alpha, PyTorch's CPU kernel fuses a multiply and an add, which restride's do not.
bool is_one(const c10::IValue& alpha) { return alpha.isInt() && alpha.toInt() == 1; }

bool add(Arguments all) {
  return is_one(all[2]) && pointwise("add", all.slice(0, 2), all[3].toTensor());
}
bool sub(Arguments all) {
  const auto is_bool = [](const c10::IValue& x) { return x.toTensor().scalar_type() == at::kBool; };
  return is_one(all[2]) && !is_bool(all[0]) && !is_bool(all[1]) &&
         pointwise("sub", all.slice(0, 2), all[3].toTensor());
}
bool mul(Arguments all) { return pointwise("mul", all.slice(0, 2), all[2].toTensor()); }
bool divide(Arguments all) { return pointwise("div", all.slice(0, 2), all[2].toTensor()); }

bool absolute(Arguments all) {
  const at::Tensor& x = all[0].toTensor();
  const at::Tensor& out = all[1].toTensor();
  if (x.is_complex() || x.scalar_type() == at::kBool || !is_beside(x, out)) return false;
  // abs is the one whose functional form passes an empty output.
  if (out.numel() == 0 && x.numel() > 0) {
    const std::vector<int64_t> strides = at::infer_dense_strides(x.sizes(), x.strides());
    out.resize_(x.sizes()).as_strided_(x.sizes(), strides);
  }
  return pointwise("abs", all.slice(0, 1), out);
}

bool cat(Arguments all) {
  const at::Tensor& out = all[2].toTensor();
  std::vector<View> views;
  for (const c10::IValue& item : all[0].toListRef()) {
    const at::Tensor& x = item.toTensor();
    if (!is_beside(x, out) || !c10::canCast(x.scalar_type(), out.scalar_type())) return false;
    at::assert_no_overlap(out, x);
    views.push_back(view_of(x));
  }
  return is_plain(out) && bridge().cat(views, all[1].toInt(), view_of(out));
}

at::Tensor pad(const at::Tensor& x, c10::IntArrayRef amounts, const at::Scalar& value) {
  const std::optional<Number> number = number_of(value);
  std::vector<int64_t> shape = x.sizes().vec();
  bool is_ours = number && is_plain(x) && amounts.size() % 2 == 0 &&
                 amounts.size() <= 2 * shape.size() &&
                 std::ranges::any_of(amounts, [](int64_t amount) { return amount > 0; });
  for (size_t i = 0; is_ours && i < amounts.size(); i += 2) {
    int64_t& size = shape[shape.size() - 1 - i / 2];
    is_ours = !c10::add_overflows(size, amounts[i], &size) &&
              !c10::add_overflows(size, amounts[i + 1], &size) && size > 0;
  }
  if (is_ours) {
    at::Tensor out = at::empty(shape, x.options().memory_format(x.suggest_memory_format()));
    if (bridge().pad(view_of(x), {amounts.data(), amounts.size()}, *number, view_of(out))) {
      return out;
    }
  }
  return at::compositeexplicitautograd::constant_pad_nd(x, amounts, value);
}

}  // namespace

void register_arithmetic(torch::Library& library) {
  serve<own_or_cpu<add, 3>>(library, "add.out");
  serve<own_or_cpu<sub, 3>>(library, "sub.out");
  serve<own_or_cpu<mul, 2>>(library, "mul.out");
  serve<own_or_cpu<divide, 2>>(library, "div.out");
  serve<own_or_cpu<absolute, 1>>(library, "abs.out");
  serve<own_or_cpu<cat, 2>>(library, "cat.out");
  library.impl("constant_pad_nd", TORCH_FN(pad));
}

}  // namespace restride::shim
