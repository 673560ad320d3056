// Each pointwise op over dense arrays. The exact ones are plain loops, which the compiler
// vectorizes.

#include <cmath>
#include <cstring>
#include <type_traits>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"
#include "core/dtype_traits.h"
#include "core/number_cast.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/pointwise.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using enum Pointwise;

template <class T>
struct Complex {
  T real;
  T imag;

  friend bool operator==(const Complex&, const Complex&) = default;
};

/// Smith's method, which does not overflow where the quotient does not.
template <class T>
HWY_INLINE Complex<T> divide(Complex<T> a, Complex<T> b) {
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
HWY_INLINE auto apply(Complex<T> a, Complex<T> b) {
  using C = Complex<T>;
  if constexpr (kOp == kNeg) return C{-a.real, -a.imag};
  if constexpr (kOp == kAbs) return std::hypot(a.real, a.imag);
  if constexpr (kOp == kAdd) return C{a.real + b.real, a.imag + b.imag};
  if constexpr (kOp == kSub) return C{a.real - b.real, a.imag - b.imag};
  if constexpr (kOp == kMul)
    return C{a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  if constexpr (kOp == kDiv) return divide(a, b);
  if constexpr (kOp == kEq || kOp == kNe) return static_cast<uint8_t>((a == b) == (kOp == kEq));
}

template <Pointwise kOp, class T>
HWY_INLINE auto apply(T a, T b) {
  // Integers wrap, which only unsigned ones as wide as int may.
  using Wide = std::conditional_t<std::is_integral_v<T>,
                                  std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>, T>;
  const auto x = static_cast<Wide>(a);                   // NOLINT(bugprone-signed-char-misuse)
  [[maybe_unused]] const auto y = static_cast<Wide>(b);  // NOLINT(bugprone-signed-char-misuse)
  if constexpr (kOp == kNeg) return static_cast<T>(-x);
  if constexpr (kOp == kAbs && std::is_floating_point_v<T>) return std::abs(a);
  if constexpr (kOp == kAbs && std::is_integral_v<T>)
    return static_cast<T>(a > 0 || std::is_unsigned_v<T> ? x : -x);
  if constexpr (kOp == kAdd) return static_cast<T>(x + y);
  if constexpr (kOp == kSub) return static_cast<T>(x - y);
  if constexpr (kOp == kMul) return static_cast<T>(x * y);
  if constexpr (kOp == kDiv) return a / b;
  if constexpr (kOp == kMinimum) return b < a || b != b ? b : a;  // a NaN on either side wins
  if constexpr (kOp == kMaximum) return b > a || b != b ? b : a;
  if constexpr (kOp == kEq) return static_cast<uint8_t>(a == b);
  if constexpr (kOp == kNe) return static_cast<uint8_t>(a != b);
  if constexpr (kOp == kLt) return static_cast<uint8_t>(a < b);
  if constexpr (kOp == kLe) return static_cast<uint8_t>(a <= b);
}

template <Pointwise kOp, class T>
void map(std::byte* out, const std::byte* const* in, int64_t count) {
  const std::byte* const a = in[0];
  const std::byte* const b = in[arity(kOp) - 1];
  for (int64_t i = 0; i < count; ++i) {
    const auto result =
        apply<kOp>(load_unaligned<T>(a + i * sizeof(T)), load_unaligned<T>(b + i * sizeof(T)));
    store_unaligned(out + i * sizeof(result), result);
  }
}

template <class T>
void pick(std::byte* out, const std::byte* const* in, int64_t count) {
  const std::byte* const condition = in[0];
  const std::byte* const a = in[1];
  const std::byte* const b = in[2];
  for (int64_t i = 0; i < count; ++i) {
    const auto yes = load_unaligned<T>(a + i * sizeof(T));
    const auto no = load_unaligned<T>(b + i * sizeof(T));
    store_unaligned(out + i * sizeof(T), condition[i] != std::byte{0} ? yes : no);
  }
}

template <Pointwise kOp, class T>
HWY_INLINE T by_libm(T x) {
  if constexpr (kOp == kExp) return std::exp(x);
  if constexpr (kOp == kLog) return std::log(x);
  if constexpr (kOp == kSqrt) return std::sqrt(x);
  if constexpr (kOp == kRsqrt) return 1 / std::sqrt(x);
  if constexpr (kOp == kSin) return std::sin(x);
  if constexpr (kOp == kCos) return std::cos(x);
  if constexpr (kOp == kTanh) return std::tanh(x);
  if constexpr (kOp == kSigmoid) return 1 / (1 + std::exp(-x));
}

/// Highway's functions hold only within a range; `is_covered` says where.
template <Pointwise kOp, class D, class V = hn::Vec<D>>
HWY_INLINE V by_highway(D d, V x, hn::Mask<D>& is_covered) {
  using T = hn::TFromD<D>;
  const V one = hn::Set(d, 1);
  const auto within = [&](V value, T low, T high) HWY_ATTR {
    is_covered = hn::And(hn::Ge(value, hn::Set(d, low)), hn::Le(value, hn::Set(d, high)));
    return hn::IfThenElse(is_covered, x, one);
  };
  constexpr T kLeast = std::numeric_limits<T>::min();
  constexpr T kMost = std::numeric_limits<T>::max();
  if constexpr (kOp == kSqrt || kOp == kRsqrt) {
    is_covered = hn::Eq(one, one);
    return kOp == kSqrt ? hn::Sqrt(x) : hn::Div(one, hn::Sqrt(x));
  }
  if constexpr (kOp == kExp) return hn::Exp(d, within(x, -80, 80));
  if constexpr (kOp == kLog) return hn::Log(d, within(x, kLeast, kMost / 2));
  if constexpr (kOp == kSin) return hn::Sin(d, within(x, -39000, 39000));
  if constexpr (kOp == kCos) return hn::Cos(d, within(x, -39000, 39000));
  if constexpr (kOp == kTanh) return hn::Tanh(d, within(x, -kMost, kMost));
  if constexpr (kOp == kSigmoid)
    return hn::Div(one, hn::Add(one, hn::Exp(d, hn::Neg(within(x, -80, 80)))));
}

/// An element's result does not depend on its neighbours or its position.
template <Pointwise kOp, class T>
void transcendental(std::byte* out, const std::byte* const* in, int64_t count) {
  const hn::ScalableTag<T> d;
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<T>()));
  const auto one_vector = [&](std::byte* to, const std::byte* from) HWY_ATTR {
    auto x = hn::Zero(d);
    std::memcpy(static_cast<void*>(&x), from, sizeof(x));
    auto is_covered = hn::FirstN(d, 0);
    auto y = by_highway<kOp>(d, x, is_covered);
    if (!hn::AllTrue(d, is_covered)) [[unlikely]] {
      std::array<T, kLanes> lanes;  // NOLINT(*-member-init)
      hn::StoreU(hn::IfThenElse(is_covered, hn::Set(d, 1), x), d, lanes.data());
      for (T& lane : lanes) lane = lane == 1 ? lane : by_libm<kOp>(lane);  // 1 is always covered
      y = hn::IfThenElse(is_covered, y, hn::LoadU(d, lanes.data()));
    }
    std::memcpy(to, &y, sizeof(y));
  };
  constexpr int64_t kVectorBytes = kLanes * sizeof(T);
  const std::byte* const from = in[0];
  const int64_t size = count * sizeof(T);
  std::array<std::byte, kVectorBytes> last{};
  const int64_t whole = size / kVectorBytes * kVectorBytes;
  if (whole < size) std::memcpy(last.data(), from + whole, size - whole);
  for (int64_t i = 0; i < size; i += kVectorBytes) {
    one_vector(i < whole ? out + i : last.data(), i < whole ? from + i : last.data());
  }
  if (whole < size) std::memcpy(out + whole, last.data(), size - whole);
}

template <class T, Pointwise... kOps>
MapFn among(Pointwise op) {
  MapFn found = nullptr;
  const auto consider = [&]<Pointwise kOp> {
    if constexpr (needs_floats(kOp) && kOp != kDiv) {
      if (op == kOp) found = transcendental<kOp, T>;
    } else {
      if (op == kOp) found = map<kOp, T>;
    }
  };
  (consider.template operator()<kOps>(), ...);
  return found;
}

MapFn find_pick(int64_t element_bytes) {
  if (element_bytes <= 2) return element_bytes == 1 ? pick<uint8_t> : pick<uint16_t>;
  if (element_bytes <= 8) return element_bytes == 4 ? pick<uint32_t> : pick<uint64_t>;
  return pick<Complex<double>>;
}

MapFn find_map(Pointwise op, DType dtype) {
  if (op == kWhere) return find_pick(itemsize(dtype));
  if (dtype == DType::kComplex64)
    return among<Complex<float>, kNeg, kAbs, kAdd, kSub, kMul, kDiv, kEq, kNe>(op);
  if (dtype == DType::kComplex128)
    return among<Complex<double>, kNeg, kAbs, kAdd, kSub, kMul, kDiv, kEq, kNe>(op);
  return visit_native(dtype, [&]<class T>(T) -> MapFn {
    if (const MapFn ordering = among<T, kAbs, kMinimum, kMaximum, kLt, kLe>(op)) return ordering;
    if constexpr (std::is_integral_v<T>) {
      return among<std::make_unsigned_t<T>, kNeg, kAdd, kSub, kMul, kEq, kNe>(
          op);  // blind to the sign
    } else {
      return among<T, kNeg, kAdd, kSub, kMul, kDiv, kEq, kNe, kExp, kLog, kSqrt, kRsqrt, kSin, kCos,
                   kTanh, kSigmoid>(op);
    }
  });
}

void add_kernels(Kernels& kernels) { kernels.find_map = find_map; }

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_pointwise_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
