#pragma once

// What the ops share.

#include <span>
#include <string_view>
#include <vector>

#include "core/function_ref.h"
#include "plan/collective_moves.h"
#include "restride/ops/ops.h"
#include "runtime/executor.h"

namespace restride {

/// Completes `key`, which holds the op's own arguments, with the layouts, and runs the plan.
void run_op(std::string_view op, PlanKey& key, std::span<const Tensor> outputs,
            std::span<const Tensor> inputs, const Crossing* crossing,
            FunctionRef<Plan(RankTensors)> planner);

/// The shape of `xs` joined along `dim`, in which alone they may differ.
Dims joined_shape(std::string_view op, std::span<const Tensor> xs, int dim);

/// Refuses an empty list, and tensors on devices of several types.
void check_one_device_type(std::string_view op, std::span<const Tensor> xs);
/// Refuses tensors that differ in shape or dtype, or whose dtype lacks the reduction.
void check_reducible(std::string_view op, std::span<const Tensor> xs, Reduction reduction);

/// Where a result goes: `out` if there is one, and else new memory on `device`.
struct Destination {
  const Tensor* out = nullptr;
  Device device;
  const Crossing* crossing = nullptr;
};

Tensor cat_into(std::string_view op, const std::vector<Tensor>& xs, int64_t dim, Destination to);
Tensor reduce_into(std::string_view op, const std::vector<Tensor>& xs, Reduction reduction,
                   Destination to);

}  // namespace restride
