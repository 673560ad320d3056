#pragma once

// The pointwise ops on one element, for CPU and GPU kernels alike. An op of one operand ignores
// `b`.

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
  if constexpr (kOp == Pointwise::kAdd) return C{a.real + b.real, a.imag + b.imag};
  if constexpr (kOp == Pointwise::kSub) return C{a.real - b.real, a.imag - b.imag};
  if constexpr (kOp == Pointwise::kMul)
    return C{a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  if constexpr (kOp == Pointwise::kDiv) return complex_quotient(a, b);
  if constexpr (kOp == Pointwise::kEq || kOp == Pointwise::kNe)
    return static_cast<uint8_t>((a.real == b.real && a.imag == b.imag) == (kOp == Pointwise::kEq));
}

template <Pointwise kOp, class T>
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
}

}  // namespace restride::scalar
