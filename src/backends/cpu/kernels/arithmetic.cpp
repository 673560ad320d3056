// float32 arithmetic that reads and writes half floats itself, which saves a formula most of its
// trips through the cache.

#include <type_traits>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"
#include "core/number_cast.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/arithmetic.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

// Elsewhere Highway's float16 conversions do not round to nearest even or keep infinities.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr int64_t kLanes = HWY_MAX_BYTES / 4;

template <class T>
HWY_INLINE auto load_lanes(const std::byte* from) {
  const hn::Rebind<T, Floats> d;
  return hn::BitCast(d, hn::LoadU(hn::Repartition<uint8_t, decltype(d)>(),
                                  reinterpret_cast<const uint8_t*>(from)));
}

template <class T, class V>
HWY_INLINE void store_lanes(std::byte* to, V v) {
  const hn::Repartition<uint8_t, hn::Rebind<T, Floats>> bytes;
  hn::StoreU(hn::BitCast(bytes, v), bytes, reinterpret_cast<uint8_t*>(to));
}

struct Single {
  using Bits = float;
  static HWY_INLINE float decode(float value) { return value; }
  static HWY_INLINE float encode(float value) { return value; }
  static HWY_INLINE Vector load(const std::byte* from) { return load_lanes<float>(from); }
  static HWY_INLINE void store(std::byte* to, Vector v) { store_lanes<float>(to, v); }
};

struct Half : Float16 {
  static HWY_INLINE Vector load(const std::byte* from) {
    return hn::PromoteTo(Floats(), load_lanes<hwy::float16_t>(from));
  }
  static HWY_INLINE void store(std::byte* to, Vector v) {
    store_lanes<hwy::float16_t>(to, hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), v));
  }
};

struct Brain : BFloat16 {
  static HWY_INLINE Vector load(const std::byte* from) {
    const hn::Rebind<uint32_t, Floats> words;
    return hn::BitCast(Floats(),
                       hn::ShiftLeft<16>(hn::PromoteTo(words, load_lanes<uint16_t>(from))));
  }
  /// Arithmetic has made any NaN quiet, so it survives being cut short.
  static HWY_INLINE void store(std::byte* to, Vector v) {
    const hn::Rebind<uint32_t, Floats> words;
    const auto bits = hn::BitCast(words, v);
    const auto half_to_even =
        hn::Add(hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1)), hn::Set(words, 0x7FFF));
    const auto rounded =
        hn::Add(bits, hn::IfThenElseZero(hn::RebindMask(words, hn::Eq(v, v)), half_to_even));
    store_lanes<uint16_t>(
        to, hn::DemoteTo(hn::Rebind<uint16_t, Floats>(),
                         hn::BitCast(hn::Rebind<int32_t, Floats>(), hn::ShiftRight<16>(rounded))));
  }
};

template <Pointwise kOp, class T>
HWY_INLINE T apply(T a, T b) {
  if constexpr (kOp == Pointwise::kAdd) return a + b;
  if constexpr (kOp == Pointwise::kSub) return a - b;
  if constexpr (kOp == Pointwise::kMul) return a * b;
  if constexpr (kOp == Pointwise::kDiv) return a / b;
}

/// An operand as one array, or as the product of two.
template <class Codec, bool kProduct = false>
struct Term {
  static constexpr int kArrays = kProduct ? 2 : 1;
  static constexpr int64_t kSize = sizeof(typename Codec::Bits);

  HWY_INLINE Vector vector(int64_t i) const {
    const Vector v = Codec::load(rows[0].data + i * kSize);
    if constexpr (kProduct) return v * Codec::load(rows[1].data + i * kSize);
    return v;
  }
  HWY_INLINE float element(int64_t i) const {
    const auto at = [&](Rows array) {
      return Codec::decode(load_unaligned<typename Codec::Bits>(array.data + i * kSize));
    };
    return kProduct ? at(rows[0]) * at(rows[kArrays - 1]) : at(rows[0]);
  }
  HWY_INLINE void next_row() {
    for (Rows& array : rows) array.data += array.pitch_bytes;
  }
  static HWY_INLINE Term of(const Rows* arrays) {
    Term term{};
    std::copy_n(arrays, kArrays, term.rows.begin());
    return term;
  }

  std::array<Rows, kArrays> rows;
};

template <Pointwise kOp, class Out, class A, class B>
void arithmetic(const Rows* arrays, int64_t rows, int64_t columns) {
  constexpr int64_t kSize = sizeof(typename Out::Bits);
  Rows out = arrays[0];
  A a = A::of(arrays + 1);
  B b = B::of(arrays + 1 + A::kArrays);
  for (; rows > 0; --rows, out.data += out.pitch_bytes, a.next_row(), b.next_row()) {
    int64_t i = 0;
    for (; i + kLanes <= columns; i += kLanes) {
      Out::store(out.data + i * kSize, apply<kOp>(a.vector(i), b.vector(i)));
    }
    HWY_UNROLL(1)
    for (; i < columns; ++i) {
      asm volatile("");  // a vectorized tail would triple the code
      store_unaligned(out.data + i * kSize, Out::encode(apply<kOp>(a.element(i), b.element(i))));
    }
  }
}

template <Pointwise kOp, class Narrow, class Out, class A>
RowsFn with_second(TermKind b) {
  if constexpr (kOp <= Pointwise::kSub) {
    if (b.is_product) {
      return b.is_narrow ? arithmetic<kOp, Out, A, Term<Narrow, true>>
                         : arithmetic<kOp, Out, A, Term<Single, true>>;
    }
  }
  return b.is_narrow ? arithmetic<kOp, Out, A, Term<Narrow>>
                     : arithmetic<kOp, Out, A, Term<Single>>;
}

template <Pointwise kOp, class Narrow, class Out>
RowsFn with_first(TermKind a, TermKind b) {
  if constexpr (kOp <= Pointwise::kSub) {
    if (a.is_product) {
      return a.is_narrow ? with_second<kOp, Narrow, Out, Term<Narrow, true>>(b)
                         : with_second<kOp, Narrow, Out, Term<Single, true>>(b);
    }
  }
  return a.is_narrow ? with_second<kOp, Narrow, Out, Term<Narrow>>(b)
                     : with_second<kOp, Narrow, Out, Term<Single>>(b);
}

template <Pointwise kOp>
RowsFn with_op(const ArithmeticSpec& spec) {
  if (spec.narrow == DType::kFloat16) {
    return (spec.narrows_result ? with_first<kOp, Half, Half>
                                : with_first<kOp, Half, Single>)(spec.a, spec.b);
  }
  return (spec.narrows_result ? with_first<kOp, Brain, Brain>
                              : with_first<kOp, Brain, Single>)(spec.a, spec.b);
}

RowsFn find_arithmetic(const ArithmeticSpec& spec) {
  switch (spec.op) {
    case Pointwise::kAdd:
      return with_op<Pointwise::kAdd>(spec);
    case Pointwise::kSub:
      return with_op<Pointwise::kSub>(spec);
    case Pointwise::kMul:
      return with_op<Pointwise::kMul>(spec);
    default:
      return with_op<Pointwise::kDiv>(spec);
  }
}

void add_kernels(Kernels& kernels) { kernels.find_arithmetic = find_arithmetic; }

#else

void add_kernels(Kernels& /*kernels*/) {}

#endif

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_arithmetic_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
