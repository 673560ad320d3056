#pragma once

// Takes codes out of the words that they are packed in.

#include "checkpoint/quantized/weights.h"

namespace restride::checkpoint {

/// Each 4-bit float is given as the e4m3 with its bits, which is smaller by this factor.
inline constexpr double kE2M1Factor = 64;

/// A byte for each of the weight's codes or zeros in `words`, which is a whole allocation. Along
/// `dim` they may end in values that stand for nothing.
Tensor unpacked(const QuantizedWeight& weight, const Tensor& words, int dim, bool adds_one);

}  // namespace restride::checkpoint
