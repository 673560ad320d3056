#include "restride/ops/ops.h"

#include <algorithm>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/shape.h"
#include "ops/common.h"
#include "runtime/device/call_site.h"

namespace restride {
namespace {

void run_elementwise(std::string_view op, const Tensor& dst, std::span<const Tensor> sources,
                     const plan::Expr& expr, const runtime::Crossing* crossing = nullptr) {
  ops::run_op(op, runtime::PlanKey::begin(runtime::PlanKind::kElementwise).add(expr), {&dst, 1},
              sources, crossing, [&](plan::OpTensors t) {
                return plan::plan_elementwise(t.outputs[0], t.inputs, expr);
              });
}

Tensor output_for(std::string_view op, const Tensor* out, const Dims& shape, DType dtype,
                  Device device, const Tensor& like) {
  checked_numel(op, shape);
  if (out == nullptr) return runtime::new_result(op, shape, dtype, device, like);
  check_out_shape(op, out->shape(), shape);
  return *out;
}

}  // namespace

void copy(const Tensor& dst, const Tensor& src, bool non_blocking, Where where) {
  const runtime::CallScope scope(where);
  check_copy_shapes(dst.shape(), src.shape());
  const runtime::Crossing crossing{.non_blocking = non_blocking};
  run_elementwise("copy", dst, {&src, 1}, plan::Expr(), &crossing);
}

void fill(const Tensor& dst, const Scalar& value, Where where) {
  const runtime::CallScope scope(where);
  const ElementBytes bytes = encode_fill_value("fill", dst.dtype(), value);
  ops::run_op("fill",
              runtime::PlanKey::begin(runtime::PlanKind::kFill).add(plan::Expr::fill(bytes)),
              {&dst, 1}, {}, nullptr,
              [&](plan::OpTensors t) { return plan::plan_fill(t.outputs[0], bytes); });
}

Tensor zeros(const Dims& shape, DType dtype, Device device, bool pinned, Where where) {
  const runtime::CallScope scope(where);
  Tensor result = empty(shape, dtype, device, pinned);
  fill(result, 0);
  return result;
}

Tensor contiguous(const Tensor& x, const ContiguousOptions& options, Where where) {
  const runtime::CallScope scope(where);
  Tensor result = output_for("contiguous", options.out, x.shape(),
                             options.dtype.value_or(x.dtype()), x.device(), x);
  if (options.dtype) {
    RESTRIDE_CHECK(result.dtype() == *options.dtype, "contiguous: dtype is {}, but out has {}",
                   to_string(*options.dtype), to_string(result.dtype()));
  }
  run_elementwise("contiguous", result, {&x, 1}, plan::Expr());
  return result;
}

Tensor reshape(const Tensor& x, const Dims& shape, Where where) {
  if (const std::optional<Layout> layout = x.layout().reshape(shape)) {
    return {x.storage(), *layout, x.dtype()};
  }
  return contiguous(x, {}, where).view(shape);
}

Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, const PadOptions& options,
           Where where) {
  const runtime::CallScope scope(where);
  const ops::Padded padded = ops::check_pad(x.shape(), amounts);
  Tensor result = output_for("pad", options.out, padded.shape, x.dtype(), x.device(), x);
  const ElementBytes value = encode_fill_value("pad", result.dtype(), options.value);
  ops::run_op("pad",
              runtime::PlanKey::begin(runtime::PlanKind::kPad)
                  .add(padded.before)
                  .add(plan::Expr::fill(value)),
              {&result, 1}, {&x, 1}, nullptr, [&](plan::OpTensors t) {
                return plan::plan_pad(t.outputs[0], t.inputs[0], padded.before, value);
              });
  return result;
}

Tensor ops::cat_into(std::string_view op, const std::vector<Tensor>& xs, int64_t dim,
                     ops::ResultPlace to) {
  const ops::Joined joined = ops::check_cat(op, xs, dim);
  Tensor result = output_for(op, to.out, joined.shape, joined.dtype, to.device, xs[0]);
  ops::run_op(op, runtime::PlanKey::begin(runtime::PlanKind::kCat).add(joined.dim), {&result, 1},
              xs, to.crossing, [&](plan::OpTensors t) {
                return plan::plan_cat(t.outputs[0], t.inputs, joined.dim);
              });
  return result;
}

Tensor cat(const std::vector<Tensor>& xs, int64_t dim, const OutOptions& options, Where where) {
  const runtime::CallScope scope(where);
  RESTRIDE_CHECK(!xs.empty(), "cat: the list is empty; give at least one tensor");
  return ops::cat_into("cat", xs, dim, {options.out, xs[0].device()});
}

Tensor ops::reduce_into(std::string_view op, const std::vector<Tensor>& xs, Reduction reduction,
                        ops::ResultPlace to) {
  ops::check_reducible(op, xs, reduction);
  Tensor result = output_for(op, to.out, xs[0].shape(), xs[0].dtype(), to.device, xs[0]);
  run_elementwise(op, result, xs, plan::Expr::over(std::ssize(xs), reduction), to.crossing);
  return result;
}

Tensor reduce(const std::vector<Tensor>& xs, Reduction op, const OutOptions& options, Where where) {
  const runtime::CallScope scope(where);
  RESTRIDE_CHECK(!xs.empty(), "reduce: the list is empty; give at least one tensor");
  return ops::reduce_into("reduce", xs, op, {options.out, xs[0].device()});
}

}  // namespace restride
