#pragma once

// The arithmetic of interpreted micro-ops. It is that of the generated kernels, in loops over
// registers.

#include "backends/gpu/formulas/micro_ops.h"
#include "backends/gpu/kernels/lanes.h"
#include "core/numbers/dtype_traits.h"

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

/// How many values the registers of these micro-ops hold.
template <class Register>
int values_in(const MicroOp* steps) {
  for (; steps->kind != MicroOp::Kind::kEnd; ++steps) {
    if (steps->size_bytes > 4) return Register::kWords / 4;
  }
  return Register::kWords;
}

/// Calls `visit.template operator()<kSize>()` with the size of a micro-op's elements.
template <int kWidestBytes = 16, class Visit>
[[gnu::always_inline]] inline void for_size(const MicroOp& micro_op, const Visit& visit) {
  if (micro_op.size_bytes == 1) visit.template operator()<1>();
  if (micro_op.size_bytes == 2) visit.template operator()<2>();
  if (micro_op.size_bytes == 4) visit.template operator()<4>();
  if constexpr (kWidestBytes > 4) {
    if (micro_op.size_bytes == 8) visit.template operator()<8>();
    if (micro_op.size_bytes == 16) visit.template operator()<16>();
  }
}

/// The type that kernels hold a dtype in, given its row's kind and C++ type.
template <NumberKind kKind, class T>
auto element_of() {
  if constexpr (kKind == NumberKind::kBool) {
    return Bool{};
  } else if constexpr (kKind == NumberKind::kMinifloat) {
    return Mini<T>{};
  } else if constexpr (kKind == NumberKind::kComplex) {
    return Complex<T>{};
  } else {
    return T{};
  }
}

/// Calls `visit.template operator()<T>()`, for bools and minifloats only if `kVisitsAll`. A kernel
/// that so much as mentions a double cannot be started on a device without fp64.
template <bool kHasFp64, bool kVisitsAll, class Visit>
void visit_dtype(DType dtype, const Visit& visit) {
  using enum NumberKind;
  // NOLINTBEGIN(bugprone-macro-parentheses, bugprone-branch-clone, misc-redundant-expression)
#define RESTRIDE_VISIT(enumerator, kind, type, ...)                        \
  case DType::enumerator:                                                  \
    if constexpr ((kHasFp64 || !std::is_same_v<type, double>) &&           \
                  (kVisitsAll || (kind != kBool && kind != kMinifloat))) { \
      visit.template operator()<decltype(element_of<kind, type>())>();     \
    }                                                                      \
    break;
  switch (dtype) { RESTRIDE_DTYPES(RESTRIDE_VISIT) }
#undef RESTRIDE_VISIT
  // NOLINTEND(bugprone-macro-parentheses, bugprone-branch-clone, misc-redundant-expression)
}

template <bool kHasFp64, class Visit>
void visit_native(DType dtype, const Visit& visit) {
  visit_dtype<kHasFp64, false>(dtype, visit);
}

template <bool kHasFp64, class Visit>
void visit_any(DType dtype, const Visit& visit) {
  visit_dtype<kHasFp64, true>(dtype, visit);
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
  if constexpr (!has_body(kOp, std::is_integral_v<T>, IsComplex<T>)) {
    return;
  } else if constexpr (arity(kOp) == 1) {
    result.template assign<T>([&](int i) { return compute<kOp>(a.template get<T>(i)); });
  } else {
    result.template assign<T>(
        [&](int i) { return compute<kOp>(a.template get<T>(i), b.template get<T>(i)); });
  }
}

template <class T, class Register>
void pointwise(const MicroOp& micro_op, const Register& a, const Register& b, Register& result) {
  using enum Pointwise;
  if constexpr (IsComplex<T>) {
    if (micro_op.kind == MicroOp::Kind::kScale) {
      result.template assign<T>([&](int i) {
        const auto x = a.template get<T>(i);
        const auto by = b.template get<decltype(T::real)>(i);
        return micro_op.op == kMul ? scale<kMul>(x, by) : scale<kDiv>(x, by);
      });
      return;
    }
  }
  [&, op = micro_op.op]<size_t... kOps>(std::index_sequence<kOps...>) {
    ((op == Pointwise{kOps} ? compute_all<T, Pointwise{kOps}>(a, b, result) : void()), ...);
  }(std::make_index_sequence<kNumPointwise>());
}

/// What a micro-op gives that neither touches memory nor jumps.
template <bool kHasFp64, class Register>
RESTRIDE_OUT_OF_LINE void evaluate(const MicroOp& micro_op,
                                   std::array<Register, kNumRegisters>& registers) {
  using Kind = MicroOp::Kind;
  const Register& a = registers[micro_op.operands[0]];
  const Register& b = registers[micro_op.operands[1]];
  const Register& c = registers[micro_op.operands[2]];
  Register& result = registers[micro_op.result];
  const int pitch_bits = micro_op.size_bytes <= 4 ? 0 : 2;
  const auto by_words = [&](const auto& word) { result.template assign<uint32_t>(word); };
  if (micro_op.kind == Kind::kCast) {
    cast<kHasFp64>(a, micro_op.dtype, micro_op.cast_to, result);
  } else if (micro_op.kind == Kind::kConstant) {
    by_words([&](int w) { return micro_op.value[w & ((1 << pitch_bits) - 1)]; });
  } else if (micro_op.kind >= Kind::kAnd) {
    by_words([&](int w) {
      const uint32_t x = a.words[w];
      const uint32_t y = b.words[w];
      return micro_op.kind == Kind::kAnd ? x & y : (micro_op.kind == Kind::kOr ? x | y : x ^ y);
    });
  } else if (micro_op.op == Pointwise::kWhere) {
    by_words([&](int w) {
      return where(a.template get<Bool>(w >> pitch_bits), b.words[w], c.words[w]);
    });
  } else {
    visit_native<kHasFp64>(micro_op.dtype,
                           [&]<class T>() { pointwise<T>(micro_op, a, b, result); });
  }
}

/// Runs a job's micro-ops once. `load(micro-op, operand, result)` and `store(micro-op, value)`
/// reach memory.
template <bool kHasFp64, class Register, class Load, class Store>
void run_steps(const MicroOp* micro_ops, uint32_t num_operands,
               std::array<Register, kNumRegisters>& registers, const Load& load,
               const Store& store) {
  uint32_t source = 1;
  for (const MicroOp* micro_op = micro_ops + 1; micro_op->kind != MicroOp::Kind::kEnd; ++micro_op) {
    if (micro_op->kind == MicroOp::Kind::kLoad) {
      load(*micro_op, micro_op->index == MicroOp::kCurrentSource ? source : micro_op->index,
           registers[micro_op->result]);
    } else if (micro_op->kind == MicroOp::Kind::kStore) {
      store(*micro_op, registers[micro_op->operands[0]]);
    } else if (micro_op->kind > MicroOp::Kind::kEnd) {
      evaluate<kHasFp64>(*micro_op, registers);
    } else if (micro_op->kind == MicroOp::Kind::kJump || ++source == num_operands) {
      micro_op = micro_ops + micro_op->index - 1;
    }
  }
}

}  // namespace restride::gpu
