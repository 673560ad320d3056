#pragma once

// The ways in which a reduction or a collective combines its inputs.

#include <cstdint>
#include <optional>
#include <string_view>

#include "restride/core/export.h"

namespace restride {

enum class ReduceOp : uint8_t { kSum, kAvg, kProduct, kMin, kMax, kBand, kBor, kBxor };

/// "sum", "avg", "product", "min", "max", "band", "bor" or "bxor".
RESTRIDE_API std::string_view to_string(ReduceOp op);
RESTRIDE_API ReduceOp parse_reduce_op(std::string_view name);

/// A ReduceOp, or the result of `premul_sum`.
class Reduction {
 public:
  Reduction(ReduceOp op) : op_(op) {}  // NOLINT(google-explicit-constructor)

  ReduceOp op() const { return op_; }
  std::optional<double> factor() const { return factor_; }

 private:
  friend Reduction premul_sum(double factor);

  ReduceOp op_;
  std::optional<double> factor_;
};

/// Multiplies each input by `factor`, then sums. For floating and complex dtypes.
inline Reduction premul_sum(double factor) {
  Reduction reduction(ReduceOp::kSum);
  reduction.factor_ = factor;
  return reduction;
}

}  // namespace restride
