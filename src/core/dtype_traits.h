#pragma once

#include <string_view>

#include "restride/core/dtype.h"
#include "restride/core/reduce_op.h"

namespace restride {

inline constexpr int kNumDTypes = static_cast<int>(DType::kComplex128) + 1;

constexpr bool is_signed_integer(DType t) { return t >= DType::kInt8 && t <= DType::kInt64; }
constexpr bool is_unsigned_integer(DType t) { return t >= DType::kUInt8 && t <= DType::kUInt64; }
constexpr bool is_integer(DType t) { return is_signed_integer(t) || is_unsigned_integer(t); }
constexpr bool is_float8(DType t) {
  return t >= DType::kFloat8E4M3FN && t <= DType::kFloat8E8M0FNU;
}
/// Floats narrower than float32. They compute in float32.
constexpr bool is_minifloat(DType t) { return t >= DType::kFloat8E4M3FN && t <= DType::kBFloat16; }
constexpr DType computed_in(DType t) { return is_minifloat(t) ? DType::kFloat32 : t; }
constexpr bool is_floating(DType t) { return t >= DType::kFloat8E4M3FN && t <= DType::kFloat64; }
constexpr bool is_complex(DType t) { return t >= DType::kComplex64; }

/// The dtype of a complex number's parts; any other dtype unchanged.
constexpr DType real_dtype(DType t) {
  if (t == DType::kComplex64) return DType::kFloat32;
  return t == DType::kComplex128 ? DType::kFloat64 : t;
}

/// PyTorch's promotion. Throws where it has none: 8-bit floats, and unsigned types above 8 bits
/// with anything but floats.
DType promote_types(std::string_view op, DType a, DType b);

/// The one place that decides which reductions a dtype has. Throws for the others.
void check_reduction(std::string_view op, Reduction reduction, DType dtype);

}  // namespace restride
