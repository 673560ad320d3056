#pragma once

// Runs formulas over tensors that have one value for each element, or one for each block.

#include <vector>

#include "core/box.h"
#include "core/function_ref.h"
#include "plan/move/formula.h"
#include "restride/runtime/tensor.h"

namespace restride::checkpoint {

/// `tensors[0]` is written, and the others are the formula's sources. All are broadcast to `shape`,
/// of which the last `reduced_dims` are reduced.
void run_formula(const plan::Formula& formula, const Dims& shape, std::span<const Tensor> tensors,
                 int reduced_dims = 0);

/// Views of a box's elements, and of the blocks that the box touches.
struct BlockViews {
  std::vector<Tensor> fine;
  std::vector<Tensor> coarse;
};

/// Visits the parts of the box in which all blocks are alike. There each dimension has become two:
/// the block, and the place in it, where the coarse views have size 1. Indices 100 to 400 in blocks
/// of 128 are visited as (1, 28), (2, 128) and (1, 16).
void for_each_block_run(const Box& box, const Dims& block, const BlockViews& views,
                        FunctionRef<void(const BlockViews&)> visit);

/// The same bytes as another dtype, in `shape`. The tensor is a whole allocation.
Tensor reinterpreted(const Tensor& tensor, DType dtype, const Dims& shape);

}  // namespace restride::checkpoint
