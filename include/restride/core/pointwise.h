#pragma once

// The table of pointwise ops. The enum, the C++ and Python functions, the promotion rules and every
// backend's kernels come from its rows. docs/extending.md shows how to add one.

#include <cstdint>
#include <string_view>

#include "restride/core/export.h"

// A row is the enumerator, PyTorch's name, what the op gives, and then the fields of
// PointwiseTraits (src/core/numbers/pointwise_traits.h) that differ from their defaults.
// clang-format off
#define RESTRIDE_POINTWISE_OPS(UNARY, BINARY, TERNARY)                                             \
  UNARY(kNeg, neg, "-x", .takes_complex = true, .refuses_bool = true, .python_operator = "neg")    \
  UNARY(kAbs, abs, "The magnitude of x", .takes_complex = true, .python_operator = "abs")          \
  UNARY(kExp, exp, "e to the power of x", .is_transcendental = true)                               \
  UNARY(kLog, log, "The natural logarithm of x", .is_transcendental = true)                        \
  UNARY(kSqrt, sqrt, "The square root of x", .is_transcendental = true)                            \
  UNARY(kRsqrt, rsqrt, "1 / sqrt(x)", .is_transcendental = true)                                   \
  UNARY(kSin, sin, "The sine of x in radians", .is_transcendental = true, .is_long = true)         \
  UNARY(kCos, cos, "The cosine of x in radians", .is_transcendental = true, .is_long = true)       \
  UNARY(kTanh, tanh, "The hyperbolic tangent of x", .is_transcendental = true)                     \
  UNARY(kSigmoid, sigmoid, "1 / (1 + exp(-x))", .is_transcendental = true)                         \
  BINARY(kAdd, add, "x + other", .takes_complex = true, .python_operator = "add")                  \
  BINARY(kSub, sub, "x - other", .takes_complex = true, .refuses_bool = true,                      \
         .python_operator = "sub")                                                                 \
  BINARY(kMul, mul, "x * other", .takes_complex = true, .python_operator = "mul")                  \
  BINARY(kDiv, div, "x / other", .needs_floats = true, .takes_complex = true,                      \
         .python_operator = "truediv")                                                             \
  BINARY(kMinimum, minimum, "The lesser of x and other (NaN if either is)", .selects = true)       \
  BINARY(kMaximum, maximum, "The greater of x and other (NaN if either is)", .selects = true)      \
  BINARY(kEq, eq, "x == other", .takes_complex = true, .compares = true, .python_operator = "eq")  \
  BINARY(kNe, ne, "x != other", .takes_complex = true, .compares = true, .python_operator = "ne")  \
  BINARY(kLt, lt, "x < other", .compares = true, .python_operator = "lt")                          \
  BINARY(kLe, le, "x <= other", .compares = true, .python_operator = "le")                         \
  BINARY(kGt, gt, "x > other", .compares = true, .is_rewritten = true, .python_operator = "gt")    \
  BINARY(kGe, ge, "x >= other", .compares = true, .is_rewritten = true, .python_operator = "ge")   \
  TERNARY(kWhere, where, "x where the condition holds, and other elsewhere",                       \
          .takes_complex = true, .selects = true)                                                  \
  UNARY(kGelu, gelu, "x times the normal distribution's CDF at x", .is_transcendental = true)
// clang-format on

namespace restride {

#define RESTRIDE_ENUMERATOR(op, ...) op,
enum class Pointwise : uint8_t {
  RESTRIDE_POINTWISE_OPS(RESTRIDE_ENUMERATOR, RESTRIDE_ENUMERATOR, RESTRIDE_ENUMERATOR)
};
#undef RESTRIDE_ENUMERATOR

/// PyTorch's name, such as "rsqrt".
RESTRIDE_API std::string_view to_string(Pointwise op);

}  // namespace restride
