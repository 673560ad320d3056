#pragma once

// The plans of the single-tensor ops. Buffer 0 is the output and the inputs follow in order.
// Arguments have been validated.

#include <span>

#include "plan/move/plan.h"

namespace restride::plan {

/// What planning needs to know of a tensor.
struct TensorSpec {
  const Layout* layout;
  DType dtype;
};

/// An op's buffers: its outputs, and then its inputs.
struct OpTensors {
  std::span<const TensorSpec> outputs;
  std::span<const TensorSpec> inputs;
};

Plan plan_fill(TensorSpec dst, const ElementBytes& value);

/// A copy, or a reduction, of whole tensors that broadcast to the destination.
Plan plan_elementwise(TensorSpec dst, std::span<const TensorSpec> sources, const Expr& expr);

/// One copy and up to two fills per dimension. `before[d]` elements are added in front of
/// dimension d, or cropped if negative; the destination's shape gives the rest.
Plan plan_pad(TensorSpec dst, TensorSpec src, const Dims& before, const ElementBytes& value);

Plan plan_cat(TensorSpec dst, std::span<const TensorSpec> sources, int dim);

/// Each output is a copy of the input of the same number.
Plan plan_copy_each(OpTensors tensors);

}  // namespace restride::plan
