#include "restride/ops/ops.h"

#include <algorithm>

#include "core/check.h"
#include "core/dtype_traits.h"
#include "core/shape.h"
#include "core/small_buffer.h"
#include "plan/tensor_moves.h"
#include "runtime/executor.h"

namespace restride {
namespace {

using Planner = FunctionRef<Plan(TensorSpec dst, std::span<const TensorSpec> sources)>;

/// Completes `key`, which holds the op's own arguments, with the layouts, and runs the plan.
void run(std::string_view op, PlanKey& key, const Tensor& dst, std::span<const Tensor> sources,
         Planner planner) {
  SmallBuffer<const Tensor*> tensors(sources.size() + 1);
  tensors[0] = &dst;
  for (size_t i = 0; i < sources.size(); ++i) tensors[i + 1] = &sources[i];
  for (const Tensor* tensor : tensors.span()) key.add(tensor->layout(), tensor->dtype());
  Executor& executor = Executor::of(dst.device());
  const auto plan = executor.cached(key, [&] {
    std::vector<TensorSpec> specs;
    for (const Tensor& source : sources) specs.push_back({&source.layout(), source.dtype()});
    return planner({&dst.layout(), dst.dtype()}, specs);
  });
  executor.run(op, plan, {tensors.span()});
}

void run_elementwise(std::string_view op, const Tensor& dst, std::span<const Tensor> sources,
                     const Expr& expr) {
  run(op, PlanKey::begin(PlanKind::kElementwise).add(expr), dst, sources,
      [&](TensorSpec out, std::span<const TensorSpec> in) {
        return plan_elementwise(out, in, expr);
      });
}

Tensor output_for(std::string_view op, const Tensor* out, const Dims& shape, DType dtype,
                  Device device) {
  checked_numel(op, shape);
  if (out == nullptr) return empty(shape, dtype, device);
  RESTRIDE_CHECK(out->shape() == shape, "{}: out has shape {}; it must have the result's shape, {}",
                 op, to_string(out->shape()), to_string(shape));
  return *out;
}

bool broadcasts(const Dims& from, const Dims& to) {
  const int added = to.size() - from.size();
  for (int d = 0; d < from.size(); ++d) {
    if (added < 0 || (from[d] != 1 && from[d] != to[added + d])) return false;
  }
  return true;
}

bool is_skipped_by_cat(const Tensor& x) { return x.ndim() == 1 && x.numel() == 0; }

}  // namespace

void copy(const Tensor& dst, const Tensor& src) {
  RESTRIDE_CHECK(broadcasts(src.shape(), dst.shape()),
                 "copy: the source's shape {} does not broadcast to the destination's, {}",
                 to_string(src.shape()), to_string(dst.shape()));
  run_elementwise("copy", dst, {&src, 1}, Expr());
}

void fill(const Tensor& dst, const Scalar& value) {
  const ElementBytes bytes = encode_fill_value("fill", dst.dtype(), value);
  run("fill", PlanKey::begin(PlanKind::kFill).add(Expr::fill(bytes)), dst, {},
      [&](TensorSpec out, std::span<const TensorSpec>) { return plan_fill(out, bytes); });
}

Tensor zeros(const Dims& shape, DType dtype, Device device) {
  Tensor result = empty(shape, dtype, device);
  fill(result, 0);
  return result;
}

Tensor contiguous(const Tensor& x, const ContiguousOptions& options) {
  Tensor result = output_for("contiguous", options.out, x.shape(),
                             options.dtype.value_or(x.dtype()), x.device());
  if (options.dtype) {
    RESTRIDE_CHECK(result.dtype() == *options.dtype, "contiguous: dtype is {}, but out has {}",
                   to_string(*options.dtype), to_string(result.dtype()));
  }
  run_elementwise("contiguous", result, {&x, 1}, Expr());
  return result;
}

Tensor reshape(const Tensor& x, const Dims& shape) {
  if (const std::optional<Layout> layout = x.layout().reshape(shape)) {
    return {x.storage(), *layout, x.dtype()};
  }
  return contiguous(x).view(shape);
}

Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, const PadOptions& options) {
  RESTRIDE_CHECK(amounts.size() % 2 == 0 && std::ssize(amounts) <= int64_t{2} * x.ndim(),
                 "pad: got {} amounts for {} dimensions; give a (before, after) pair for each of "
                 "the last ones",
                 amounts.size(), x.ndim());
  Dims shape = x.shape();
  Dims before = Dims::filled(x.ndim(), 0);
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int d = x.ndim() - 1 - static_cast<int>(i / 2);
    const auto [low, high] = std::minmax(amounts[i], amounts[i + 1]);
    RESTRIDE_CHECK(-kMaxElements <= low && high <= kMaxElements,
                   "pad: amounts ({}, {}) are too large; sizes stay below 2^58", amounts[i],
                   amounts[i + 1]);
    RESTRIDE_CHECK(shape[d] + low + high >= 0,
                   "pad: amounts ({}, {}) crop more than the {} elements of dimension {}",
                   amounts[i], amounts[i + 1], shape[d], d);
    before[d] = amounts[i];
    shape[d] += low + high;
  }
  Tensor result = output_for("pad", options.out, shape, x.dtype(), x.device());
  const ElementBytes value = encode_fill_value("pad", result.dtype(), options.value);
  run("pad", PlanKey::begin(PlanKind::kPad).add(before).add(Expr::fill(value)), result, {&x, 1},
      [&](TensorSpec out, std::span<const TensorSpec> in) {
        return plan_pad(out, in[0], before, value);
      });
  return result;
}

Tensor cat(const std::vector<Tensor>& xs, int64_t dim, const OutOptions& options) {
  RESTRIDE_CHECK(!xs.empty(), "cat: the list is empty; give at least one tensor");
  auto first = std::ranges::find_if_not(xs, is_skipped_by_cat);
  if (first == xs.end()) first = xs.begin();
  RESTRIDE_CHECK(first->ndim() > 0, "cat: input {} has no dimensions; scalars cannot be joined",
                 first - xs.begin());
  const int d = wrap_dim("cat", dim, first->ndim());
  Dims shape = first->shape();
  int64_t extent = 0;
  DType dtype = xs[0].dtype();
  for (const Tensor& x : xs) {
    dtype = promote_types("cat", dtype, x.dtype());
    if (is_skipped_by_cat(x)) continue;
    if (x.ndim() == shape.size()) shape[d] = x.shape()[d];
    RESTRIDE_CHECK(x.shape() == shape,
                   "cat: input {} has shape {} and input {} has {}; they may differ only in "
                   "dimension {}",
                   &x - xs.data(), to_string(x.shape()), first - xs.begin(),
                   to_string(first->shape()), d);
    extent = std::min(extent + shape[d], kMaxElements + 1);
  }
  shape[d] = extent;
  Tensor result = output_for("cat", options.out, shape, dtype, xs[0].device());
  run("cat", PlanKey::begin(PlanKind::kCat).add(d), result, xs,
      [&](TensorSpec out, std::span<const TensorSpec> in) { return plan_cat(out, in, d); });
  return result;
}

Tensor reduce(const std::vector<Tensor>& xs, ReduceOp op, const OutOptions& options) {
  RESTRIDE_CHECK(!xs.empty(), "reduce: the list is empty; give at least one tensor");
  const Tensor& first = xs[0];
  check_reduction("reduce", op, first.dtype());
  for (const Tensor& x : xs) {
    RESTRIDE_CHECK(
        x.shape() == first.shape() && x.dtype() == first.dtype(),
        "reduce: input {} is {} {} and input 0 is {} {}; all must have one shape and dtype",
        &x - xs.data(), to_string(x.dtype()), to_string(x.shape()), to_string(first.dtype()),
        to_string(first.shape()));
  }
  Tensor result = output_for("reduce", options.out, first.shape(), first.dtype(), first.device());
  run_elementwise("reduce", result, xs,
                  Expr::reduce(op, op == ReduceOp::kAvg ? std::ssize(xs) : 1));
  return result;
}

}  // namespace restride
