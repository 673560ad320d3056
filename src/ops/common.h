#pragma once

// What the ops share.

#include <span>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/function_ref.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/promotion.h"
#include "plan/move/tensor_moves.h"
#include "restride/ops/ops.h"
#include "runtime/exec/executor.h"
#include "runtime/interop/framework.h"

namespace restride::ops {

/// Completes `key`, which holds the op's own arguments, with the layouts, and runs the plan.
void run_op(std::string_view op, runtime::PlanKey& key, std::span<const Tensor> outputs,
            std::span<const Tensor> inputs, const runtime::Crossing* crossing,
            FunctionRef<plan::Plan(plan::OpTensors)> planner);

struct Padded {
  Dims shape;
  /// The amount in front of each dimension.
  Dims before;
};

Padded check_pad(Dims shape, const std::vector<int64_t>& amounts);

struct Joined {
  Dims shape;
  DType dtype = DType::kFloat32;
  int dim = 0;
};

/// For Tensors or Traced values, of which there is at least one.
template <class T>
Joined check_cat(std::string_view op, const std::vector<T>& xs, int64_t dim) {
  const auto is_skipped = [](const T& x) { return x.ndim() == 1 && x.shape()[0] == 0; };
  auto first = std::ranges::find_if_not(xs, is_skipped);
  if (first == xs.end()) first = xs.begin();
  RESTRIDE_CHECK(first->ndim() > 0, "{}: input {} has no dimensions; scalars cannot be joined", op,
                 first - xs.begin());
  const int d = wrap_dim(op, dim, first->ndim());
  Dims shape = first->shape();
  int64_t extent = 0;
  DType dtype = xs[0].dtype();
  for (const T& x : xs) {
    dtype = promote_types(op, dtype, x.dtype());
    if (is_skipped(x)) continue;
    if (x.ndim() == shape.size()) shape[d] = x.shape()[d];
    RESTRIDE_CHECK(x.shape() == shape,
                   "{}: input {} has shape {} and input {} has {}; they may differ only in "
                   "dimension {}",
                   op, &x - xs.data(), to_string(x.shape()), first - xs.begin(),
                   to_string(first->shape()), d);
    extent = std::min(extent + shape[d], kMaxElements + 1);
  }
  shape[d] = extent;
  return {shape, dtype, d};
}

/// The shape of `xs` joined along `dim`, in which alone they may differ.
Dims joined_shape(std::string_view op, std::span<const Tensor> xs, int dim);

/// Refuses an empty list, and tensors on devices of several types.
void check_one_device_type(std::string_view op, std::span<const Tensor> xs);
/// Refuses tensors that differ in shape or dtype, or whose dtype lacks the reduction.
void check_reducible(std::string_view op, std::span<const Tensor> xs, Reduction reduction);

/// Where a result goes: `out` if there is one, and else new memory on `device`.
struct ResultPlace {
  const Tensor* out = nullptr;
  Device device;
  const runtime::Crossing* crossing = nullptr;
};

Tensor cat_into(std::string_view op, const std::vector<Tensor>& xs, int64_t dim, ResultPlace to);
Tensor reduce_into(std::string_view op, const std::vector<Tensor>& xs, Reduction reduction,
                   ResultPlace to);

}  // namespace restride::ops
