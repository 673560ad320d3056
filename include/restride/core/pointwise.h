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
  UNARY(kGelu, gelu, "x times the normal distribution's CDF at x", .is_transcendental = true)      \
  UNARY(kNdtr, ndtr, "The normal distribution's CDF at x", .is_transcendental = true)              \
  UNARY(kErf, erf, "The error function of x", .is_transcendental = true)                           \
  UNARY(kExpm1, expm1, "exp(x) - 1, accurate near 0", .is_transcendental = true)                   \
  UNARY(kLog1p, log1p, "log(1 + x), accurate near 0", .is_transcendental = true)                   \
  UNARY(kLog2, log2, "The logarithm of x to base 2", .is_transcendental = true)                    \
  UNARY(kLog10, log10, "The logarithm of x to base 10", .is_transcendental = true)                 \
  UNARY(kTan, tan, "The tangent of x in radians", .is_transcendental = true, .is_long = true)      \
  UNARY(kAsin, asin, "The inverse sine of x", .is_transcendental = true, .is_long = true)          \
  UNARY(kAcos, acos, "The inverse cosine of x", .is_transcendental = true, .is_long = true)        \
  UNARY(kAtan, atan, "The inverse tangent of x", .is_transcendental = true, .is_long = true)       \
  UNARY(kSinh, sinh, "The hyperbolic sine of x", .is_transcendental = true, .is_long = true)       \
  UNARY(kCosh, cosh, "The hyperbolic cosine of x", .is_transcendental = true, .is_long = true)     \
  UNARY(kAsinh, asinh, "The inverse of sinh at x", .is_transcendental = true, .is_long = true)     \
  UNARY(kAcosh, acosh, "The inverse of cosh at x", .is_transcendental = true, .is_long = true)     \
  UNARY(kAtanh, atanh, "The inverse of tanh at x", .is_transcendental = true, .is_long = true)     \
  UNARY(kFloor, floor, "x rounded down", .refuses_bool = true, .rounds = true)                     \
  UNARY(kCeil, ceil, "x rounded up", .refuses_bool = true, .rounds = true)                         \
  UNARY(kTrunc, trunc, "x rounded toward 0", .refuses_bool = true, .rounds = true)                 \
  UNARY(kRound, round, "x rounded, a half to even", .refuses_bool = true, .rounds = true)          \
  BINARY(kPow, pow, "x to the power of other", .is_long = true, .python_operator = "pow")          \
  BINARY(kAtan2, atan2, "The angle of the point (other, x)", .needs_floats = true,                 \
         .is_long = true)                                                                          \
  BINARY(kFmod, fmod, "The remainder of x / other, with the sign of x", .is_long = true)           \
  BINARY(kRemainder, remainder, "The remainder of x / other, with the sign of other",              \
         .is_long = true, .python_operator = "mod")                                                \
  BINARY(kFloorDivide, floor_divide, "x / other, rounded down", .is_long = true,                   \
         .python_operator = "floordiv")                                                            \
  BINARY(kBitwiseAnd, bitwise_and, "x & other", .needs_integers = true, .python_operator = "and")  \
  BINARY(kBitwiseOr, bitwise_or, "x | other", .needs_integers = true, .python_operator = "or")     \
  BINARY(kBitwiseXor, bitwise_xor, "x ^ other", .needs_integers = true, .python_operator = "xor")  \
  BINARY(kBitwiseLeftShift, bitwise_left_shift, "x << other", .needs_integers = true,              \
         .python_operator = "lshift")                                                              \
  BINARY(kBitwiseRightShift, bitwise_right_shift, "x >> other", .needs_integers = true,            \
         .python_operator = "rshift")                                                              \
  UNARY(kBitwiseNot, bitwise_not, "~x", .needs_integers = true, .is_rewritten = true,              \
        .python_operator = "invert")                                                               \
  UNARY(kLogicalNot, logical_not, "Whether x is 0", .takes_complex = true, .compares = true,       \
        .is_rewritten = true)                                                                      \
  BINARY(kLogicalAnd, logical_and, "Whether neither x nor other is 0", .takes_complex = true,      \
         .compares = true, .is_rewritten = true)                                                   \
  BINARY(kLogicalOr, logical_or, "Whether x or other is not 0", .takes_complex = true,             \
         .compares = true, .is_rewritten = true)                                                   \
  BINARY(kLogicalXor, logical_xor, "Whether just one of x and other is 0", .takes_complex = true,  \
         .compares = true, .is_rewritten = true)                                                   \
  UNARY(kIsnan, isnan, "Whether x is NaN", .takes_complex = true, .compares = true,                \
        .is_rewritten = true)                                                                      \
  UNARY(kIsinf, isinf, "Whether x is infinite", .compares = true, .is_rewritten = true)            \
  UNARY(kSign, sign, "-1, 0 or 1, by the sign of x", .is_rewritten = true)                         \
  UNARY(kReciprocal, reciprocal, "1 / x", .needs_floats = true, .takes_complex = true,             \
        .is_rewritten = true)                                                                      \
  UNARY(kRelu, relu, "The greater of x and 0", .refuses_bool = true, .is_rewritten = true)         \
  UNARY(kSilu, silu, "x times sigmoid(x)", .needs_floats = true, .is_rewritten = true)             \
  UNARY(kImag, imag, "The imaginary part of x", .takes_complex = true)                             \
  BINARY(kComplexOf, complex_of, "The complex number x + other * i", .needs_floats = true)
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
