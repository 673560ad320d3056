#pragma once

// PyTorch's type promotion: the dtype in which operands of several dtypes meet.

#include <span>
#include <string_view>

#include "restride/core/dtype.h"
#include "restride/core/pointwise.h"

namespace restride {

/// Throws where PyTorch has no common dtype: 8-bit floats, and unsigned types above 8 bits with
/// anything but floats.
DType promote_types(std::string_view op, DType a, DType b);

/// A lower rank counts only if it is of a higher kind of number.
enum class PromotionRank : uint8_t { kNumber, kNoDimensions, kTensor };

struct Promotable {
  DType dtype;
  PromotionRank rank;
};

struct PointwiseTypes {
  /// What the operands are brought to, a condition apart.
  DType common;
  DType result;
};

/// Throws where PyTorch has no such op, or restride has none.
PointwiseTypes infer_types(Pointwise op, std::span<const Promotable> operands);

/// Whether an in-place op may store the one in the other: the kind of number may not fall.
bool can_store(DType from, DType to);

}  // namespace restride
