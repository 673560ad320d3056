#pragma once

// The arithmetic of interpreted steps. It is that of the generated kernels, in loops over
// registers.

#include "backends/gpu/kernels/lanes.h"
#include "backends/gpu/steps.h"

namespace restride::gpu {

/// Values of up to 4 bytes take a word each. Wider ones take four, so there are fewer.
template <int kWordCount>
struct alignas(kWordCount > 16 ? 64 : 16) RegisterOf {
  static constexpr int kWords = kWordCount;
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

  /// `value(i)` reads values of the type `From`, which may be this register's.
  template <class From, class Value>
  void assign(const Value& value) {
    constexpr int kToPitch = kPitch<sizeof(value(0))>;
    constexpr int kCount = kWords / larger(kPitch<sizeof(From)>, kToPitch);
    // A GPU needs constant indices. A CPU device vectorizes a loop well only if it is left whole.
    constexpr int kUnroll = kWords > 16 ? 1 : kCount;
    RegisterOf result;  // NOLINT(*-member-init)
#pragma unroll kUnroll
    for (int i = 0; i < kCount; ++i) result.set_packed(i, to_packed(value(i)));
    *this = result;
  }
};

/// Calls `visit.template operator()<kSize>()` with the size of a step's elements.
template <int kWidestBytes = 16, class Visit>
[[gnu::always_inline]] inline void for_size(const Step& step, const Visit& visit) {
  if (step.size_bytes == 1) visit.template operator()<1>();
  if (step.size_bytes == 2) visit.template operator()<2>();
  if (step.size_bytes == 4) visit.template operator()<4>();
  if constexpr (kWidestBytes > 4) {
    if (step.size_bytes == 8) visit.template operator()<8>();
    if (step.size_bytes == 16) visit.template operator()<16>();
  }
}

/// Calls `visit.template operator()<T>()`. A kernel that so much as mentions a double cannot be
/// started on a device without fp64.
template <bool kHasFp64, class Visit>
void visit_native(DType dtype, const Visit& visit) {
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
void visit_any(DType dtype, const Visit& visit) {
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

template <class To, class From, class Register>
void convert_all(const Register& x, Register& result) {
  result.template assign<From>([&](int i) { return convert<To>(x.template get<From>(i)); });
}

template <bool kHasFp64, class From, class Register>
RESTRIDE_OUT_OF_LINE void cast_from(const Register& x, DType to, Register& result) {
  visit_any<kHasFp64>(to, [&]<class To>() { convert_all<To, From>(x, result); });
}

/// Narrow types are first widened, which is exact and spares most of the pairs.
template <bool kHasFp64, class Register>
void cast(const Register& x, DType from, DType to, Register& result) {
  visit_any<kHasFp64>(from, [&]<class From>() {
    if constexpr (sizeof(From) >= 4) {
      cast_from<kHasFp64, From>(x, to, result);
    } else {
      using Wide = std::conditional_t<IsMini<From>, float, int32_t>;
      convert_all<Wide, From>(x, result);
      if (!IsMini<From> || to != DType::kFloat32) cast_from<kHasFp64, Wide>(result, to, result);
    }
  });
}

template <class T, Pointwise kOp, class Register>
void compute_all(const Register& a, const Register& b, Register& result) {
  constexpr bool kIsTranscendental = kOp >= Pointwise::kExp && kOp <= Pointwise::kSigmoid;
  constexpr bool kOrders =
      kOp == Pointwise::kMinimum || kOp == Pointwise::kMaximum || kOp >= Pointwise::kLt;
  if constexpr ((kIsTranscendental && !std::is_floating_point_v<T>) || (kOrders && IsComplex<T>)) {
    return;
  } else if constexpr (kOp < Pointwise::kAdd) {
    result.template assign<T>([&](int i) { return compute<kOp>(a.template get<T>(i)); });
  } else {
    result.template assign<T>(
        [&](int i) { return compute<kOp>(a.template get<T>(i), b.template get<T>(i)); });
  }
}

template <class T, class Register>
void pointwise(const Step& step, const Register& a, const Register& b, Register& result) {
  using enum Pointwise;
  if constexpr (IsComplex<T>) {
    if (step.kind == Step::Kind::kScale) {
      result.template assign<T>([&](int i) {
        const auto x = a.template get<T>(i);
        const auto by = b.template get<decltype(T::real)>(i);
        return step.op == kMul ? scale<kMul>(x, by) : scale<kDiv>(x, by);
      });
      return;
    }
  }
  [&, op = step.op]<size_t... kOps>(std::index_sequence<kOps...>) {
    ((op == Pointwise{kOps} ? compute_all<T, Pointwise{kOps}>(a, b, result) : void()), ...);
  }(std::make_index_sequence<static_cast<size_t>(kLe) + 1>());
}

/// What a step gives that neither touches memory nor jumps.
template <bool kHasFp64, class Register>
RESTRIDE_OUT_OF_LINE void evaluate(const Step& step,
                                   std::array<Register, kNumRegisters>& registers) {
  using Kind = Step::Kind;
  const Register& a = registers[step.operands[0]];
  const Register& b = registers[step.operands[1]];
  const Register& c = registers[step.operands[2]];
  Register& result = registers[step.result];
  const int pitch_bits = step.size_bytes <= 4 ? 0 : 2;
  const auto by_words = [&](const auto& word) { result.template assign<uint32_t>(word); };
  if (step.kind == Kind::kCast) {
    cast<kHasFp64>(a, step.dtype, step.cast_to, result);
  } else if (step.kind == Kind::kConstant) {
    by_words([&](int w) { return step.value[w & ((1 << pitch_bits) - 1)]; });
  } else if (step.kind >= Kind::kAnd) {
    by_words([&](int w) {
      const uint32_t x = a.words[w];
      const uint32_t y = b.words[w];
      return step.kind == Kind::kAnd ? x & y : (step.kind == Kind::kOr ? x | y : x ^ y);
    });
  } else if (step.op == Pointwise::kWhere) {
    by_words([&](int w) {
      return where(a.template get<Bool>(w >> pitch_bits), b.words[w], c.words[w]);
    });
  } else {
    visit_native<kHasFp64>(step.dtype, [&]<class T>() { pointwise<T>(step, a, b, result); });
  }
}

/// Runs a job's steps once. `load(step, operand, result)` and `store(step, value)` reach memory.
template <bool kHasFp64, class Register, class Load, class Store>
void run_steps(const Step* steps, uint32_t num_operands,
               std::array<Register, kNumRegisters>& registers, const Load& load,
               const Store& store) {
  uint32_t source = 1;
  for (const Step* step = steps + 1; step->kind != Step::Kind::kEnd; ++step) {
    if (step->kind == Step::Kind::kLoad) {
      load(*step, step->index == Step::kCurrentSource ? source : step->index,
           registers[step->result]);
    } else if (step->kind == Step::Kind::kStore) {
      store(*step, registers[step->operands[0]]);
    } else if (step->kind > Step::Kind::kEnd) {
      evaluate<kHasFp64>(*step, registers);
    } else if (step->kind == Step::Kind::kJump || ++source == num_operands) {
      step = steps + step->index - 1;
    }
  }
}

}  // namespace restride::gpu
