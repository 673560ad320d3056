#pragma once

// The arithmetic of interpreted steps. It is that of the generated kernels, in loops over
// registers.

#include "backends/gpu/kernels/lanes.h"
#include "backends/gpu/steps.h"

namespace restride::gpu {

/// Values of up to 4 bytes take a word each. Wider ones take four, so there are fewer.
struct alignas(16) Register {
  static constexpr int kWords = kInterpretedLanes * kInterpretedUnroll;
  template <int kSize>
  static constexpr int kPitch = kSize <= 4 ? 1 : 4;

  std::array<uint32_t, kWords> words;

  template <int kSize>
  Packed<kSize> packed(int i) const {
    Packed<kSize> result{};
    for (int w = 0; w < result.kWords; ++w) result.words[w] = words[i * kPitch<kSize> + w];
    return result;
  }
  template <int kSize>
  void set_packed(int i, const Packed<kSize>& value) {
    for (int w = 0; w < value.kWords; ++w) words[i * kPitch<kSize> + w] = value.words[w];
  }
  template <class T>
  T get(int i) const {
    return from_packed<T>(packed<sizeof(T)>(i));
  }

  /// `value(i)` reads values of the type `From`.
  template <class From, class Value>
  static Register of(const Value& value) {
    Register result{};
    for (int i = 0; i < kWords / larger(kPitch<sizeof(From)>, kPitch<sizeof(value(0))>); ++i) {
      result.set_packed(i, to_packed(value(i)));
    }
    return result;
  }
};

/// Calls `visit.template operator()<T>()`. A kernel that so much as mentions a double cannot be
/// started on a device without fp64.
template <bool kHasFp64, class Visit>
Register visit_native(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit.template operator()<int8_t>();
    case DType::kInt16:
      return visit.template operator()<int16_t>();
    case DType::kInt32:
      return visit.template operator()<int32_t>();
    case DType::kInt64:
      return visit.template operator()<int64_t>();
    case DType::kUInt8:
      return visit.template operator()<uint8_t>();
    case DType::kUInt16:
      return visit.template operator()<uint16_t>();
    case DType::kUInt32:
      return visit.template operator()<uint32_t>();
    case DType::kUInt64:
      return visit.template operator()<uint64_t>();
    case DType::kComplex64:
      return visit.template operator()<Complex<float>>();
    default:
      break;
  }
  if constexpr (kHasFp64) {
    if (dtype == DType::kFloat64) return visit.template operator()<double>();
    if (dtype == DType::kComplex128) return visit.template operator()<Complex<double>>();
  }
  return visit.template operator()<float>();
}

template <bool kHasFp64, class Visit>
Register visit_any(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kBool:
      return visit.template operator()<Bool>();
    case DType::kFloat8E4M3FN:
      return visit.template operator()<Mini<Float8E4M3FN>>();
    case DType::kFloat8E4M3FNUZ:
      return visit.template operator()<Mini<Float8E4M3FNUZ>>();
    case DType::kFloat8E5M2:
      return visit.template operator()<Mini<Float8E5M2>>();
    case DType::kFloat8E5M2FNUZ:
      return visit.template operator()<Mini<Float8E5M2FNUZ>>();
    case DType::kFloat8E8M0FNU:
      return visit.template operator()<Mini<Float8E8M0>>();
    case DType::kFloat16:
      return visit.template operator()<Mini<Float16>>();
    case DType::kBFloat16:
      return visit.template operator()<Mini<BFloat16>>();
    default:
      return visit_native<kHasFp64>(dtype, visit);
  }
}

template <class To, class From>
Register converted(const Register& x) {
  return Register::of<From>([&](int i) { return convert<To>(x.get<From>(i)); });
}

template <bool kHasFp64, class From>
RESTRIDE_OUT_OF_LINE Register cast_from(const Register& x, DType to) {
  return visit_any<kHasFp64>(to, [&]<class To>() { return converted<To, From>(x); });
}

/// Narrow types are first widened, which is exact and spares most of the pairs.
template <bool kHasFp64>
Register cast(const Register& x, DType from, DType to) {
  return visit_any<kHasFp64>(from, [&]<class From>() {
    using Wide = std::conditional_t<IsMini<From>, float,
                                    std::conditional_t<sizeof(From) < 4, int32_t, From>>;
    const Register wide = converted<Wide, From>(x);
    return IsMini<From> && to == DType::kFloat32 ? wide : cast_from<kHasFp64, Wide>(wide, to);
  });
}

template <class T, Pointwise kOp>
Register computed(const Register& a, const Register& b) {
  constexpr bool kIsTranscendental = kOp >= Pointwise::kExp && kOp <= Pointwise::kSigmoid;
  constexpr bool kOrders =
      kOp == Pointwise::kMinimum || kOp == Pointwise::kMaximum || kOp >= Pointwise::kLt;
  if constexpr ((kIsTranscendental && !std::is_floating_point_v<T>) || (kOrders && IsComplex<T>)) {
    return {};
  } else if constexpr (kOp < Pointwise::kAdd) {
    return Register::of<T>([&](int i) { return compute<kOp>(a.get<T>(i)); });
  } else {
    return Register::of<T>([&](int i) { return compute<kOp>(a.get<T>(i), b.get<T>(i)); });
  }
}

template <class T>
Register pointwise(const Step& step, const Register& a, const Register& b) {
  using enum Pointwise;
  if constexpr (IsComplex<T>) {
    if (step.kind == Step::Kind::kScale) {
      return Register::of<T>([&](int i) {
        const auto by = b.get<decltype(T::real)>(i);
        return step.op == kMul ? scale<kMul>(a.get<T>(i), by) : scale<kDiv>(a.get<T>(i), by);
      });
    }
  }
  Register result{};
  [&]<size_t... kOps>(std::index_sequence<kOps...>) {
    ((step.op == Pointwise{kOps} ? void(result = computed<T, Pointwise{kOps}>(a, b)) : void()),
     ...);
  }(std::make_index_sequence<static_cast<size_t>(kLe) + 1>());
  return result;
}

/// What a step gives that neither touches memory nor jumps.
template <bool kHasFp64>
RESTRIDE_OUT_OF_LINE void evaluate(const Step& step,
                                   std::array<Register, kNumRegisters>& registers) {
  using Kind = Step::Kind;
  const Register& a = registers[step.operands[0]];
  const Register& b = registers[step.operands[1]];
  const Register& c = registers[step.operands[2]];
  Register& result = registers[step.result];
  const int pitch_bits = step.size_bytes <= 4 ? 0 : 2;
  const auto by_words = [&](const auto& word) { result = Register::of<uint32_t>(word); };
  if (step.kind == Kind::kCast) {
    result = cast<kHasFp64>(a, step.dtype, step.cast_to);
  } else if (step.kind == Kind::kConstant) {
    by_words([&](int w) { return step.value[w & ((1 << pitch_bits) - 1)]; });
  } else if (step.kind >= Kind::kAnd) {
    by_words([&](int w) {
      const uint32_t x = a.words[w];
      const uint32_t y = b.words[w];
      return step.kind == Kind::kAnd ? x & y : (step.kind == Kind::kOr ? x | y : x ^ y);
    });
  } else if (step.op == Pointwise::kWhere) {
    by_words([&](int w) { return where(a.get<Bool>(w >> pitch_bits), b.words[w], c.words[w]); });
  } else {
    result =
        visit_native<kHasFp64>(step.dtype, [&]<class T>() { return pointwise<T>(step, a, b); });
  }
}

}  // namespace restride::gpu
