#pragma once

// The body of a generated loop: float32 math on one vector, in steps that are single instructions
// or nearly.

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "plan/move/formula.h"

namespace restride::cpu {

struct VectorCode {
  struct Array {
    enum class Role : uint8_t {
      kElements,
      kOnePerRow,  // read, or a total
      kOneForAll,
    };

    /// float32, float16 or bfloat16; or bool, which is read as 0 and not 0.
    DType dtype = DType::kFloat32;
    Role role = Role::kElements;

    friend auto operator<=>(const Array&, const Array&) = default;
  };

  enum class Op : uint8_t {
    kConstant,  // with the bits of `immediate`
    kLoad,      // from array `immediate`
    kAdd,
    kSub,
    kMul,
    kDiv,
    kMin,  // these two give the second operand if either is NaN
    kMax,
    kAnd,
    kOr,
    kXor,
    kSqrt,
    kMulAdd,
    kShiftLeft,  // by `immediate`
    kScale,      // by 2 to the power of a whole number; only with AVX-512
    kSelect,     // the third operand if the first two meet the Predicate `immediate`, or the fourth
    kRound,      // to the DType `immediate`
  };
  /// As x86 numbers them.
  enum class Predicate : uint8_t { kEq = 0, kLt = 1, kLe = 2, kUnordered = 3, kNe = 4 };

  struct Step {
    Op op = Op::kConstant;
    /// Earlier steps, and then -1.
    std::array<int, 4> args = {-1, -1, -1, -1};
    uint32_t immediate = 0;

    friend auto operator<=>(const Step&, const Step&) = default;
  };
  /// To a float array. For a row's total, `op` is kAdd, kMinimum or kMaximum.
  struct Store {
    int value = 0;
    int array = 0;
    Pointwise op = Pointwise::kAdd;

    friend auto operator<=>(const Store&, const Store&) = default;
  };

  /// Each has a register of its own.
  static constexpr int kMostRowTotals = 4;

  int64_t vector_bytes = 0;
  std::vector<Array> arrays{};
  std::vector<Step> steps{};
  /// They follow all steps, so an output may be exactly an input.
  std::vector<Store> stores{};

  friend auto operator<=>(const VectorCode&, const VectorCode&) = default;
};

/// Values are the numbers of steps. None is computed twice.
class VectorCodeBuilder {
 public:
  explicit VectorCodeBuilder(int64_t vector_bytes) : code{vector_bytes} {}

  /// For float32 operands. A comparison is taken only as the condition of `where`.
  static bool takes(Pointwise op);

  int add_array(VectorCode::Array array);
  int load(int array) { return step(Op::kLoad, {}, array); }
  int number(float value);
  int round(int value, DType dtype) {
    return step(Op::kRound, {value}, static_cast<uint32_t>(dtype));
  }
  int apply(Pointwise op, int a, int b);
  int where(Pointwise comparison, int a, int b, int yes, int no);

  VectorCode code;

 private:
  using Op = VectorCode::Op;
  /// exp(x) is `2^doublings * (1 + rest)`.
  struct Exponential {
    int doublings;
    int anchored;  // that plus kExpAnchor
    int rest;
  };

  int step(Op op, std::initializer_list<int> args, uint32_t immediate = 0);
  int select(VectorCode::Predicate predicate, int a, int b, int yes, int no);
  int clamp(int x, float low, float high);
  int polynomial(int x, std::span<const float> coefficients);
  int with_sign_of(int magnitude, int x);
  int power_of_two(int anchored) { return step(Op::kShiftLeft, {anchored}, 23); }
  Exponential exponential(int x);
  int exp(int x);
  int sigmoid(int x);
  int tanh(int x);
  int normal_tail(int x);
  int ndtr(int x);
  int erf(int x);

  std::map<VectorCode::Step, int> numbers_;
};

}  // namespace restride::cpu
