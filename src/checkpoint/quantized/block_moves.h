#pragma once

// Runs formulas over tensors that have one value for each element, or one for each block.

#include <vector>

#include "core/box.h"
#include "core/function_ref.h"
#include "plan/move/formula.h"
#include "restride/runtime/tensor.h"
#include "runtime/device/weight_rows.h"

namespace restride::checkpoint {

/// A formula in float32.
class FloatFormula {
 public:
  int load(int source, DType dtype) {
    return builder_.cast(builder_.load(source, dtype), DType::kFloat32);
  }
  int load(int source, const Tensor& tensor) { return load(source, tensor.dtype()); }
  int number(double value) {
    return builder_.constant(encode_element(DType::kFloat32, value), DType::kFloat32);
  }
  int apply(Pointwise op, int a, int b = 0) { return builder_.apply(op, {a, b}, DType::kFloat32); }
  int largest(int value) { return builder_.reduce(Pointwise::kMaximum, value); }
  int if_zero(int value, int then, int otherwise) {
    const int is_zero = builder_.apply(Pointwise::kEq, {value, number(0)}, DType::kBool);
    return builder_.apply(Pointwise::kWhere, {is_zero, then, otherwise}, DType::kFloat32);
  }
  /// What takes a block's largest magnitude to 448, with the roundings of transformers.
  int fp8_factor(int most);
  plan::Formula finish(int result, DType dtype) {
    return builder_.finish(builder_.cast(result, dtype));
  }

 private:
  plan::FormulaBuilder builder_;
};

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

/// Null unless the CPU has loops of its own for rows of this tensor's dtype, device and width.
const runtime::WeightKernels* row_kernels_for(const Tensor& values, int64_t width);

/// The same bytes as another dtype, in `shape`. The tensor is a whole allocation.
Tensor reinterpreted(const Tensor& tensor, DType dtype, const Dims& shape);

}  // namespace restride::checkpoint
