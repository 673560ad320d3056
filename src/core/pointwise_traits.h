#pragma once

#include <span>

#include "restride/core/dtype.h"
#include "restride/core/pointwise.h"

namespace restride {

inline constexpr int kNumPointwise = static_cast<int>(Pointwise::kWhere) + 1;

constexpr int arity(Pointwise op) {
  if (op == Pointwise::kWhere) return 3;
  return op < Pointwise::kAdd ? 1 : 2;
}
constexpr bool is_comparison(Pointwise op) { return op >= Pointwise::kEq && op <= Pointwise::kGe; }
/// It gives float32 for integers.
constexpr bool needs_floats(Pointwise op) {
  return (op >= Pointwise::kExp && op <= Pointwise::kSigmoid) || op == Pointwise::kDiv;
}

/// In PyTorch's promotion, a lower rank counts only if it is of a higher kind of number.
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
