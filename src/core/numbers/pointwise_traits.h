#pragma once

// The properties of each pointwise op, from its row in restride/core/pointwise.h. GPU kernels
// include this too, so it uses nothing of the standard library.

#include "restride/core/pointwise.h"

namespace restride {

struct PointwiseTraits {
  const char* name;
  /// As C++ spells it, for generated kernels.
  const char* enumerator;
  const char* description;
  int arity;
  /// Its body is in `scalar::by_libm`, and not in `scalar::apply`. It has one real operand.
  bool is_transcendental = false;
  /// Integers and bools become float32 first. Every transcendental op has it.
  bool needs_floats = false;
  /// It takes only integers and bools.
  bool needs_integers = false;
  /// Its code is long enough that a GPU kernel calls it, and does not repeat it for each lane.
  bool is_long = false;
  bool takes_complex = false;
  bool refuses_bool = false;
  /// It gives a whole number, and so an integer as it is.
  bool rounds = false;
  /// The result is bool.
  bool compares = false;
  /// The result is one of the operands.
  bool selects = false;
  /// `FormulaBuilder` writes it as other ops, so no backend meets it.
  bool is_rewritten = false;
  /// The "add" of `__add__`, if Python has an operator for it.
  const char* python_operator = nullptr;
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define RESTRIDE_ROW(count, op, function, text, ...)                                             \
  case Pointwise::op:                                                                            \
    traits = {                                                                                   \
        .name = #function, .enumerator = #op, .description = text, .arity = count, __VA_ARGS__}; \
    break;
#define RESTRIDE_ROW_1(...) RESTRIDE_ROW(1, __VA_ARGS__)
#define RESTRIDE_ROW_2(...) RESTRIDE_ROW(2, __VA_ARGS__)
#define RESTRIDE_ROW_3(...) RESTRIDE_ROW(3, __VA_ARGS__)
#define RESTRIDE_COUNT(...) +1

constexpr PointwiseTraits traits_of(Pointwise op) {
  PointwiseTraits traits{};
  switch (op) { RESTRIDE_POINTWISE_OPS(RESTRIDE_ROW_1, RESTRIDE_ROW_2, RESTRIDE_ROW_3) }
  traits.needs_floats |= traits.is_transcendental;
  return traits;
}

inline constexpr int kNumPointwise =
    RESTRIDE_POINTWISE_OPS(RESTRIDE_COUNT, RESTRIDE_COUNT, RESTRIDE_COUNT);

#undef RESTRIDE_ROW
#undef RESTRIDE_ROW_1
#undef RESTRIDE_ROW_2
#undef RESTRIDE_ROW_3
#undef RESTRIDE_COUNT
// NOLINTEND(bugprone-macro-parentheses)

constexpr int arity(Pointwise op) { return traits_of(op).arity; }

/// Whether backends compute `op` with a scalar body, on integers, real floats or complex numbers.
/// `where` only moves bits, so it has none.
constexpr bool has_body(Pointwise op, bool is_integral, bool is_complex) {
  const PointwiseTraits traits = traits_of(op);
  return op != Pointwise::kWhere && !traits.is_rewritten &&
         (is_integral ? !traits.needs_floats && !traits.rounds : !traits.needs_integers) &&
         (!is_complex || traits.takes_complex);
}

}  // namespace restride
