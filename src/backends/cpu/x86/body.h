#pragma once

// One turn of a generated loop as x86 instructions, before they have registers.

#include "backends/cpu/formulas/vector_code.h"

namespace restride::cpu::x86 {

/// What a turn takes.
enum class Stride : uint8_t {
  kTwoVectors,
  kVector,   // with AVX-512, those lanes that are left
  kElement,  // in the first lane, for AVX2
};

/// Values are numbers in a Body's list.
struct Operation {
  enum class Kind : uint8_t {
    kStep,     // not a load
    kUniform,  // the array's one value, which the loop has spread over a vector
    kLoad,     // widened
    kStore,    // narrowed; a bfloat16 is in the lower half of its lane
    /// Two vectors of bfloat16 as one of words. Even elements go to one vector and odd ones to the
    /// other, which takes no shuffle.
    kLoadPairs,
    kStorePairs,
    kAccumulate,  // into the total of store number `array`
    kShiftRight,  // by 16
    kBias,        // so that the upper half of a float that is not NaN is its nearest bfloat16
  };

  Kind kind = Kind::kStep;
  VectorCode::Step step{};
  int array = 0;
  /// Which of the two.
  int vector = 0;

  /// It is the same in every turn, so it is in memory and takes no instruction.
  bool is_invariant() const {
    return kind == Kind::kUniform || (kind == Kind::kStep && step.op == VectorCode::Op::kConstant);
  }
};
using Body = std::vector<Operation>;

Body body_of(const VectorCode& code, Stride stride);

/// Uniform values and rounded ones have this for NaN, which no rounding turns into a number.
inline constexpr uint32_t kQuietNan = 0x7FC00000;

}  // namespace restride::cpu::x86
