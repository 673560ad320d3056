#pragma once

// Random layouts and formulas.

#include "layers.h"
#include "plan/move/formula.h"
#include "support.h"

namespace restride::test {

/// A view of `shape` with its dimensions in any order, and some cropped, stepped or reversed.
Layout random_layout(Random& random, const Dims& shape, bool may_broadcast);
Dims random_shape(Random& random, int64_t most_elements);
/// Random ops on sources of `dtype`, whose bits every backend must give. CUDA's rsqrt is only near
/// the true value, so it gets none.
Formula random_formula(Random& random, int num_sources, DType dtype, DType result,
                       bool is_for_cuda);
/// A tree of arithmetic on any of `leaves`.
int random_arithmetic(Random& random, FormulaBuilder& builder, const std::vector<int>& leaves,
                      int64_t depth);

}  // namespace restride::test
