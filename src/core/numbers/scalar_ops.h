#pragma once

// The pointwise ops on one element, for CPU and GPU kernels alike. An op of one operand ignores
// `b`.

#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/numbers/pointwise_traits.h"

namespace restride::scalar {

template <class T>
struct Complex {
  T real;
  T imag;
};

/// Smith's method, which does not overflow where the quotient does not.
template <class T>
[[gnu::always_inline]] inline Complex<T> complex_quotient(Complex<T> a, Complex<T> b) {
  if (std::abs(b.real) < std::abs(b.imag)) {
    const T ratio = b.real / b.imag;
    const T scale = b.imag + b.real * ratio;
    return {(a.real * ratio + a.imag) / scale, (a.imag * ratio - a.real) / scale};
  }
  if (b.real == 0 && b.imag == 0) return {a.real / std::abs(b.real), a.imag / std::abs(b.imag)};
  const T ratio = b.imag / b.real;
  const T scale = b.real + b.imag * ratio;
  return {(a.real + a.imag * ratio) / scale, (a.imag - a.real * ratio) / scale};
}

template <Pointwise kOp, class T>
[[gnu::always_inline]] inline auto apply(Complex<T> a, Complex<T> b) {
  using C = Complex<T>;
  if constexpr (kOp == Pointwise::kNeg) return C{-a.real, -a.imag};
  if constexpr (kOp == Pointwise::kAbs) return std::hypot(a.real, a.imag);
  if constexpr (kOp == Pointwise::kImag) return a.imag;
  if constexpr (kOp == Pointwise::kAdd) return C{a.real + b.real, a.imag + b.imag};
  if constexpr (kOp == Pointwise::kSub) return C{a.real - b.real, a.imag - b.imag};
  if constexpr (kOp == Pointwise::kMul)
    return C{a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  if constexpr (kOp == Pointwise::kDiv) return complex_quotient(a, b);
  if constexpr (kOp == Pointwise::kEq || kOp == Pointwise::kNe)
    return static_cast<uint8_t>((a.real == b.real && a.imag == b.imag) == (kOp == Pointwise::kEq));
}

/// The remainder with the sign of `a`. A kernel cannot raise, so for integers `a % 0` is 0.
template <class T>
[[gnu::always_inline]] inline T truncated_remainder(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::fmod(a, b);
  } else {
    // The lowest integer divided by -1 would trap too.
    return b == 0 || (!std::is_unsigned_v<T> && b == static_cast<T>(-1)) ? 0 : a % b;
  }
}

/// Whether a division that left `rest` was rounded up.
template <class T>
[[gnu::always_inline]] inline bool has_other_sign(T rest, T b) {
  return rest != 0 && (rest > 0) != (b > 0);
}

template <class T>
[[gnu::always_inline]] inline T floored_quotient(T a, T b) {
  const T rest = truncated_remainder(a, b);
  const T excess = has_other_sign(rest, b) ? 1 : 0;
  if constexpr (std::is_floating_point_v<T>) {
    if (b == 0) return a / b;
    // 1 / 0.1 rounds to 10, but 0.1 fits into 1 only 9 times.
    const T nearly_whole = (a - rest) / b - excess;
    return nearly_whole == 0 ? std::copysign(T(0), a / b) : std::rint(nearly_whole);
  } else {
    if (!std::is_unsigned_v<T> && b == static_cast<T>(-1))
      return static_cast<T>(-static_cast<uint64_t>(a));
    return b == 0 ? 0 : static_cast<T>(a / b - excess);
  }
}

template <class T>
[[gnu::always_inline]] inline T power(T base, T exponent) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::pow(base, exponent);
  } else {
    // A negative power is a fraction, unless the base is 1 or -1, for which only parity counts.
    if (exponent != 0 && !(exponent > 0) && base != 1 && base != static_cast<T>(-1)) return 0;
    uint64_t result = 1;
    auto square = static_cast<uint64_t>(base);  // NOLINT(bugprone-signed-char-misuse)
    // NOLINTNEXTLINE(bugprone-signed-char-misuse)
    for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1, square *= square) {
      if ((bits & 1) != 0) result *= square;
    }
    return static_cast<T>(result);
  }
}

template <Pointwise kOp, class T>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a table, of which one row is compiled
[[gnu::always_inline]] inline auto apply(T a, T b) {
  // Integers wrap, which only unsigned ones as wide as int may.
  using Wide = std::conditional_t<std::is_integral_v<T>,
                                  std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>, T>;
  const auto x = static_cast<Wide>(a);                   // NOLINT(bugprone-signed-char-misuse)
  [[maybe_unused]] const auto y = static_cast<Wide>(b);  // NOLINT(bugprone-signed-char-misuse)
  if constexpr (kOp == Pointwise::kNeg) return static_cast<T>(-x);
  if constexpr (kOp == Pointwise::kAbs && std::is_floating_point_v<T>) return std::abs(a);
  if constexpr (kOp == Pointwise::kAbs && std::is_integral_v<T>)
    return static_cast<T>(a > 0 || std::is_unsigned_v<T> ? x : -x);
  if constexpr (kOp == Pointwise::kAdd) return static_cast<T>(x + y);
  if constexpr (kOp == Pointwise::kSub) return static_cast<T>(x - y);
  if constexpr (kOp == Pointwise::kMul) return static_cast<T>(x * y);
  if constexpr (kOp == Pointwise::kDiv) return a / b;
  if constexpr (kOp == Pointwise::kMinimum)
    return b < a || b != b ? b : a;  // a NaN on either side wins
  if constexpr (kOp == Pointwise::kMaximum) return b > a || b != b ? b : a;
  if constexpr (kOp == Pointwise::kEq) return static_cast<uint8_t>(a == b);
  if constexpr (kOp == Pointwise::kNe) return static_cast<uint8_t>(a != b);
  if constexpr (kOp == Pointwise::kLt) return static_cast<uint8_t>(a < b);
  if constexpr (kOp == Pointwise::kLe) return static_cast<uint8_t>(a <= b);
  if constexpr (kOp == Pointwise::kImag) return T(0);
  if constexpr (kOp == Pointwise::kComplexOf) return Complex<T>{a, b};
  if constexpr (kOp == Pointwise::kFloor) return std::floor(a);
  if constexpr (kOp == Pointwise::kCeil) return std::ceil(a);
  if constexpr (kOp == Pointwise::kTrunc) return std::trunc(a);
  if constexpr (kOp == Pointwise::kRound) return std::rint(a);
  if constexpr (kOp == Pointwise::kPow) return power(a, b);
  if constexpr (kOp == Pointwise::kAtan2) return std::atan2(a, b);
  if constexpr (kOp == Pointwise::kFmod) return truncated_remainder(a, b);
  if constexpr (kOp == Pointwise::kRemainder) {
    const T rest = truncated_remainder(a, b);
    return has_other_sign(rest, b) ? static_cast<T>(rest + b) : rest;
  }
  if constexpr (kOp == Pointwise::kFloorDivide) return floored_quotient(a, b);
  if constexpr (kOp == Pointwise::kBitwiseAnd) return static_cast<T>(x & y);
  if constexpr (kOp == Pointwise::kBitwiseOr) return static_cast<T>(x | y);
  if constexpr (kOp == Pointwise::kBitwiseXor) return static_cast<T>(x ^ y);
  // A count that is negative or too large shifts everything out.
  if constexpr (kOp == Pointwise::kBitwiseLeftShift)
    return static_cast<T>(y < 8 * sizeof(T) ? x << y : 0);
  if constexpr (kOp == Pointwise::kBitwiseRightShift)
    return static_cast<T>(y < 8 * sizeof(T) ? a >> y : a >> (8 * sizeof(T) - 1) >> 1);
}

/// For float32, the normal distribution's tail beyond `a` is exp(-a * a / 2) * t * p(t), where t is
/// 1 / (1 + 0.3 a). These are p's, highest first, fitted on [0, 12] to a relative error of 1.2e-7.
constexpr std::array<float, 8> normal_tail_coefficients() {
  return {0.0370576903F, -0.162935853F, 0.216194645F, -0.0627245978F,
          0.133347675F,  0.0984576344F, 0.12098904F,  0.119613774F};
}

template <Pointwise kOp, class T>
[[gnu::always_inline]] inline T by_libm(T x) {
  if constexpr (kOp == Pointwise::kExp) return std::exp(x);
  if constexpr (kOp == Pointwise::kLog) return std::log(x);
  if constexpr (kOp == Pointwise::kSqrt) return std::sqrt(x);
  if constexpr (kOp == Pointwise::kRsqrt) return 1 / std::sqrt(x);
  if constexpr (kOp == Pointwise::kSin) return std::sin(x);
  if constexpr (kOp == Pointwise::kCos) return std::cos(x);
  if constexpr (kOp == Pointwise::kTanh) return std::tanh(x);
  if constexpr (kOp == Pointwise::kSigmoid) return 1 / (1 + std::exp(-x));
  if constexpr (kOp == Pointwise::kGelu) return x / 2 * std::erfc(x * T(-0.70710678118654752440));
  if constexpr (kOp == Pointwise::kNdtr) return std::erfc(x * T(-0.70710678118654752440)) / 2;
  if constexpr (kOp == Pointwise::kErf) return std::erf(x);
  if constexpr (kOp == Pointwise::kExpm1) return std::expm1(x);
  if constexpr (kOp == Pointwise::kLog1p) return std::log1p(x);
  if constexpr (kOp == Pointwise::kLog2) return std::log2(x);
  if constexpr (kOp == Pointwise::kLog10) return std::log10(x);
  if constexpr (kOp == Pointwise::kTan) return std::tan(x);
  if constexpr (kOp == Pointwise::kAsin) return std::asin(x);
  if constexpr (kOp == Pointwise::kAcos) return std::acos(x);
  if constexpr (kOp == Pointwise::kAtan) return std::atan(x);
  if constexpr (kOp == Pointwise::kSinh) return std::sinh(x);
  if constexpr (kOp == Pointwise::kCosh) return std::cosh(x);
  if constexpr (kOp == Pointwise::kAsinh) return std::asinh(x);
  if constexpr (kOp == Pointwise::kAcosh) return std::acosh(x);
  if constexpr (kOp == Pointwise::kAtanh) return std::atanh(x);
}

}  // namespace restride::scalar
