// Each pointwise op over dense arrays, and reductions by those ops. The exact ones are plain loops,
// which the compiler vectorizes.

#include <cmath>
#include <cstring>
#include <numbers>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/approximations.h"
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

template <class D, size_t kCount, class V = hn::Vec<D>>
HWY_INLINE V polynomial(D d, V x, const std::array<float, kCount>& coefficients) {
  V sum = hn::Set(d, coefficients[0]);
  HWY_UNROLL(8)
  for (size_t i = 1; i < kCount; ++i) sum = hn::MulAdd(sum, x, hn::Set(d, coefficients[i]));
  return sum;
}

/// exp(x) is `scale * (1 + rest)`, for float32 in [-87, 88]. It takes half the instructions of
/// Highway's, which has no such bounds.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V exp_rest(D d, V x, V& scale) {
  const V anchor = hn::Set(d, kExpAnchor);
  const V shifted = hn::MulAdd(x, hn::Set(d, std::numbers::log2e_v<float>), anchor);
  scale = hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), shifted)));
  const V doublings = hn::Sub(shifted, anchor);
  V r = x;
  for (const float part : kMinusLog2) r = hn::MulAdd(doublings, hn::Set(d, part), r);
  return hn::MulAdd(polynomial(d, r, kExpCoefficients), hn::Mul(r, r), r);
}

template <class D, class V = hn::Vec<D>>
HWY_INLINE V bounded_exp(D d, V x) {
  if constexpr (std::is_same_v<hn::TFromD<D>, float>) {
    V scale;
    const V rest = exp_rest(d, x, scale);
    return hn::MulAdd(scale, rest, scale);
  } else {
    return hn::Exp(d, x);
  }
}

/// The normal distribution's tail beyond |x|, for float32. It is cut off at 12.
template <class D, class V = hn::Vec<D>>
HWY_INLINE V normal_tail(D d, V x) {
  const V a = hn::Min(hn::Abs(x), hn::Set(d, 12));
  const V t = hn::Div(hn::Set(d, 1), hn::MulAdd(a, hn::Set(d, 0.3F), hn::Set(d, 1)));
  const V sum = polynomial(d, t, scalar::normal_tail_coefficients());
  return hn::Mul(hn::Mul(sum, t), bounded_exp(d, hn::Mul(hn::Mul(a, a), hn::Set(d, -0.5F))));
}

template <class D, class V = hn::Vec<D>>
HWY_INLINE V float_erf(D d, V x) {
  const V square = hn::Mul(x, x);
  const V near = polynomial(d, square, kErfCoefficients);
  const V tail = normal_tail(d, hn::Mul(x, hn::Set(d, std::numbers::sqrt2_v<float>)));
  return hn::IfThenElse(hn::Lt(square, hn::Set(d, kErfLimit)), hn::Mul(near, x),
                        hn::CopySignToAbs(hn::MulAdd(tail, hn::Set(d, -2), hn::Set(d, 1)), x));
}

template <class D, class V = hn::Vec<D>>
HWY_INLINE V float_tanh(D d, V x) {
  V scale;
  const V rest = exp_rest(d, hn::Min(hn::Abs(hn::Add(x, x)), hn::Set(d, 20)), scale);
  const V expm1 = hn::MulAdd(scale, rest, hn::Sub(scale, hn::Set(d, 1)));
  return hn::CopySignToAbs(hn::Div(expm1, hn::Add(expm1, hn::Set(d, 2))), x);
}

/// The vector form of an op, if it has one. Most hold only within a range; `is_covered` says where.
/// Highway's log2 is left out, because it is not exact at powers of 2.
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
  if constexpr (kOp == kExp) {
    // A softmax has many masked elements, whose exp is 0.
    const auto vanishes = hn::Lt(x, hn::Set(d, sizeof(T) == 4 ? -104 : -746));
    const auto is_moderate = hn::Le(hn::Abs(x), hn::Set(d, 87));
    is_covered = hn::Or(is_moderate, vanishes);
    return hn::IfThenElseZero(is_moderate, bounded_exp(d, hn::IfThenElseZero(is_moderate, x)));
  }
  if constexpr (kOp == kLog) return hn::Log(d, within(x, kLeast, kMost / 2));
  if constexpr (kOp == kSin) return hn::Sin(d, within(x, -39000, 39000));
  if constexpr (kOp == kCos) return hn::Cos(d, within(x, -39000, 39000));
  if constexpr (kOp == kSigmoid) {
    is_covered = hn::Ge(x, hn::Set(d, -87));
    const V power = hn::Min(hn::Max(hn::Neg(x), hn::Set(d, -87)), hn::Set(d, 87));
    return hn::Div(one, hn::Add(one, bounded_exp(d, power)));
  }
  if constexpr (!std::is_same_v<T, float>) {
    if constexpr (kOp == kTanh) return hn::Tanh(d, within(x, -kMost, kMost));
  } else if constexpr (kOp == kTanh || kOp == kErf) {
    is_covered = hn::Eq(x, x);
    return kOp == kTanh ? float_tanh(d, x) : float_erf(d, x);
  } else if constexpr (kOp == kGelu || kOp == kNdtr) {
    is_covered = hn::Ge(x, hn::Set(d, -12));
    const V tail = normal_tail(d, x);
    const V cdf = hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(one, tail));
    return kOp == kGelu ? hn::Mul(x, cdf) : cdf;
  } else {
    if constexpr (kOp == kExpm1) return hn::Expm1(d, within(x, -80, 80));
    if constexpr (kOp == kLog1p) return hn::Log1p(d, within(x, -0.99F, kMost / 2));
    if constexpr (kOp == kAsin) return hn::Asin(d, within(x, -1, 1));
    if constexpr (kOp == kAcos) return hn::Acos(d, within(x, -1, 1));
    if constexpr (kOp == kAtan) return hn::Atan(d, within(x, -kMost, kMost));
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
  int64_t i = 0;
  // Two at a time hide each other's latency, and without a call their constants stay in registers.
  for (; i + 2 * kVectorBytes <= whole; i += 2 * kVectorBytes) {
    std::array<hn::Vec<decltype(d)>, 2> x{};
    std::memcpy(static_cast<void*>(x.data()), from + i, kVectorBytes);
    std::memcpy(static_cast<void*>(&x[1]), from + i + kVectorBytes, kVectorBytes);
    auto is_first_covered = hn::FirstN(d, 0);
    auto is_second_covered = is_first_covered;
    const auto first = by_highway<kOp>(d, x[0], is_first_covered);
    const auto second = by_highway<kOp>(d, x[1], is_second_covered);
    if (!hn::AllTrue(d, hn::And(is_first_covered, is_second_covered))) break;
    std::memcpy(out + i, &first, kVectorBytes);
    std::memcpy(out + i + kVectorBytes, &second, kVectorBytes);
  }
  for (; i < size; i += kVectorBytes) {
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

template <Pointwise kOp, class T>
void reduce_each_column(Rows totals, Rows terms, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    std::byte* const own = totals.data + row * totals.pitch_bytes;
    const std::array<const std::byte*, 2> in = {own, terms.data + row * terms.pitch_bytes};
    map<kOp, T>(own, in.data(), columns);
  }
}

/// As `apply`, where a NaN on either side wins.
template <Pointwise kOp, class D, class V = hn::Vec<D>>
HWY_INLINE V combine_vectors(D /*d*/, V a, V b) {
  if constexpr (kOp == kAdd) return hn::Add(a, b);
  return hn::IfThenElse(hn::Or(kOp == kMinimum ? hn::Lt(b, a) : hn::Gt(b, a), hn::Ne(b, b)), b, a);
}

template <Pointwise kOp, class D, class V = hn::Vec<D>>
HWY_INLINE hn::TFromD<D> combine_lanes(D /*d*/, V v) {
  if constexpr (hn::MaxLanes(D()) == 1) {
    return hn::GetLane(v);
  } else {
#if HWY_TARGET != HWY_SCALAR
    const hn::Half<D> half;
    return combine_lanes<kOp>(
        half, combine_vectors<kOp>(half, hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
#endif
  }
}

template <Pointwise kOp, class T>
void reduce_each_row(Rows totals, Rows terms, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte* const from = terms.data + row * terms.pitch_bytes;
    std::byte* const own = totals.data + row * totals.pitch_bytes;
    auto total = load_unaligned<T>(own);
    int64_t i = 0;
    if constexpr (std::is_floating_point_v<T>) {
      const hn::ScalableTag<T> d;
      constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<T>()));
      const auto at = [&](int64_t column) HWY_ATTR {
        auto x = hn::Zero(d);
        std::memcpy(static_cast<void*>(&x), from + column * sizeof(T), sizeof(x));
        return x;
      };
      if (columns >= kLanes) {
        auto a = at(0);
        i = kLanes;
        if (columns >= 4 * kLanes) {
          auto b = at(kLanes);
          auto c = at(2 * kLanes);
          auto e = at(3 * kLanes);
          for (i = 4 * kLanes; i + 4 * kLanes <= columns; i += 4 * kLanes) {
            a = combine_vectors<kOp>(d, a, at(i));
            b = combine_vectors<kOp>(d, b, at(i + kLanes));
            c = combine_vectors<kOp>(d, c, at(i + 2 * kLanes));
            e = combine_vectors<kOp>(d, e, at(i + 3 * kLanes));
          }
          a = combine_vectors<kOp>(d, combine_vectors<kOp>(d, a, b), combine_vectors<kOp>(d, c, e));
        }
        for (; i + kLanes <= columns; i += kLanes) a = combine_vectors<kOp>(d, a, at(i));
        total = apply<kOp>(total, combine_lanes<kOp>(d, a));
      }
    }
    for (; i < columns; ++i) total = apply<kOp>(total, load_unaligned<T>(from + i * sizeof(T)));
    store_unaligned(own, total);
  }
}

template <class T>
ReduceRowsFn reduce_rows_for(Pointwise op, bool gives_one_total) {
  if (op == kAdd) return gives_one_total ? reduce_each_row<kAdd, T> : reduce_each_column<kAdd, T>;
  if (op == kMinimum)
    return gives_one_total ? reduce_each_row<kMinimum, T> : reduce_each_column<kMinimum, T>;
  return gives_one_total ? reduce_each_row<kMaximum, T> : reduce_each_column<kMaximum, T>;
}

ReduceRowsFn find_reduce_rows(Pointwise op, DType dtype, bool gives_one_total) {
  if (dtype == DType::kFloat32) return reduce_rows_for<float>(op, gives_one_total);
  if (dtype == DType::kFloat64) return reduce_rows_for<double>(op, gives_one_total);
  return dtype == DType::kInt64 ? reduce_rows_for<int64_t>(op, gives_one_total)
                                : reduce_rows_for<uint64_t>(op, gives_one_total);
}

void add_kernels(Kernels& kernels) {
  kernels.find_map = find_map;
  kernels.find_reduce_rows = find_reduce_rows;
}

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
