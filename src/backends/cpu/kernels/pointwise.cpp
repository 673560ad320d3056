// Each pointwise op over dense arrays. The exact ones are plain loops, which the compiler
// vectorizes.

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/scalar_ops.h"
#include "core/numbers/typed_elements.h"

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
using scalar::apply;
using scalar::by_libm;
using scalar::Complex;

template <Pointwise kOp, class T>
void map(std::byte* out, const std::byte* const* in, int64_t count) {
  const std::byte* const a = in[0];
  const std::byte* const b = in[arity(kOp) - 1];
  for (int64_t i = 0; i < count; ++i) {
    const auto x = load_unaligned<T>(a + i * sizeof(T));
    if constexpr (traits_of(kOp).is_transcendental) {
      store_unaligned(out + i * sizeof(T), by_libm<kOp>(x));
    } else {
      const auto result = apply<kOp>(x, load_unaligned<T>(b + i * sizeof(T)));
      store_unaligned(out + i * sizeof(result), result);
    }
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

/// The normal distribution's tail beyond `a`, for float32 in [0, 12]. It is exp(-a * a / 2) times a
/// polynomial in 1 / (1 + 0.3 a), which is fitted to a relative error of 1.2e-7.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V normal_tail(D d, V a) {
  const V t = hn::Div(hn::Set(d, 1), hn::MulAdd(a, hn::Set(d, 0.3F), hn::Set(d, 1)));
  V sum = hn::Set(d, 0.0370576903F);
  for (const float coefficient : {-0.162935853F, 0.216194645F, -0.0627245978F, 0.133347675F,
                                  0.0984576344F, 0.12098904F, 0.119613774F}) {
    sum = hn::MulAdd(sum, t, hn::Set(d, coefficient));
  }
  return hn::Mul(hn::Mul(sum, t), hn::Exp(d, hn::Mul(hn::Mul(a, a), hn::Set(d, -0.5F))));
}

/// The vector form of an op, if it has one. Highway's functions hold only within a range;
/// `is_covered` says where.
template <Pointwise kOp, class D, class V = hn::Vec<D>>
HWY_INLINE auto by_highway(D d, [[maybe_unused]] V x, hn::Mask<D>& is_covered) {
  using T = hn::TFromD<D>;
  const V one = hn::Set(d, 1);
  [[maybe_unused]] const auto within = [&](V value, T low, T high) HWY_ATTR {
    is_covered = hn::And(hn::Ge(value, hn::Set(d, low)), hn::Le(value, hn::Set(d, high)));
    return hn::IfThenElse(is_covered, x, one);
  };
  [[maybe_unused]] constexpr T kLeast = std::numeric_limits<T>::min();
  [[maybe_unused]] constexpr T kMost = std::numeric_limits<T>::max();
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
  if constexpr (kOp == kGelu && std::is_same_v<T, float>) {
    const V y = within(x, -12, kMost);
    const V tail = normal_tail(d, hn::Min(hn::Abs(y), hn::Set(d, 12)));
    return hn::Mul(y, hn::IfThenElse(hn::Lt(y, hn::Zero(d)), tail, hn::Sub(one, tail)));
  }
}

/// An element's result does not depend on its neighbours or its position.
template <Pointwise kOp, class T>
void map_vectors(std::byte* out, const std::byte* const* in, int64_t count) {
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

template <Pointwise kOp, class T>
MapFn kernel_of() {
  constexpr bool kIsComplex = requires(T x) { x.imag; };
  if constexpr (!has_body(kOp, std::is_integral_v<T>, kIsComplex)) {
    return nullptr;
  } else if constexpr (traits_of(kOp).is_transcendental) {
    using D = hn::ScalableTag<T>;
    using Result = decltype(by_highway<kOp>(D(), hn::Zero(D()), std::declval<hn::Mask<D>&>()));
    if constexpr (std::is_void_v<Result>) {
      return map<kOp, T>;
    } else {
      return map_vectors<kOp, T>;
    }
  } else if constexpr (std::is_integral_v<T> && (kOp == kNeg || kOp == kAdd || kOp == kSub ||
                                                 kOp == kMul || kOp == kEq || kOp == kNe)) {
    // These give the same bits whatever the sign, so signed and unsigned integers share a kernel.
    return map<kOp, std::make_unsigned_t<T>>;
  } else {
    return map<kOp, T>;
  }
}

template <class T>
MapFn kernel_for(Pointwise op) {
  return [op]<size_t... kOps>(std::index_sequence<kOps...>) {
    return std::array{kernel_of<Pointwise{kOps}, T>()...}[static_cast<size_t>(op)];
  }(std::make_index_sequence<kNumPointwise>());
}

MapFn find_pick(int64_t element_bytes) {
  if (element_bytes <= 2) return element_bytes == 1 ? pick<uint8_t> : pick<uint16_t>;
  if (element_bytes <= 8) return element_bytes == 4 ? pick<uint32_t> : pick<uint64_t>;
  return pick<Complex<double>>;
}

MapFn find_map(Pointwise op, DType dtype) {
  if (op == kWhere) return find_pick(itemsize(dtype));
  if (dtype == DType::kComplex64) return kernel_for<Complex<float>>(op);
  if (dtype == DType::kComplex128) return kernel_for<Complex<double>>(op);
  return visit_native(dtype, [&]<class T>(T) { return kernel_for<T>(op); });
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
