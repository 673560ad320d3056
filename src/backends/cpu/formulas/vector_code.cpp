#include "backends/cpu/formulas/vector_code.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "backends/cpu/kernels/approximations.h"
#include "core/numbers/scalar_ops.h"

namespace restride::cpu {

using Predicate = VectorCode::Predicate;

bool VectorCodeBuilder::takes(Pointwise op) {
  using enum Pointwise;
  constexpr std::array kTaken = {kNeg,  kAbs,     kAdd,     kSub,     kMul,   kDiv,
                                 kSqrt, kRsqrt,   kMinimum, kMaximum, kWhere, kExp,
                                 kTanh, kSigmoid, kErf,     kNdtr,    kGelu};
  return std::ranges::count(kTaken, op) > 0;
}

int VectorCodeBuilder::add_array(VectorCode::Array array) {
  code.arrays.push_back(array);
  return static_cast<int>(code.arrays.size()) - 1;
}

int VectorCodeBuilder::step(Op op, std::initializer_list<int> args, uint32_t immediate) {
  VectorCode::Step made{.op = op, .immediate = immediate};
  std::ranges::copy(args, made.args.begin());
  const auto [entry, is_new] = numbers_.emplace(made, code.steps.size());
  if (is_new) code.steps.push_back(made);
  return entry->second;
}

int VectorCodeBuilder::number(float value) {
  return step(Op::kConstant, {}, std::bit_cast<uint32_t>(value));
}

int VectorCodeBuilder::select(Predicate predicate, int a, int b, int yes, int no) {
  return step(Op::kSelect, {a, b, yes, no}, static_cast<uint32_t>(predicate));
}

int VectorCodeBuilder::where(Pointwise comparison, int a, int b, int yes, int no) {
  using enum Pointwise;
  if (comparison == kEq || comparison == kNe)
    return select(comparison == kEq ? Predicate::kEq : Predicate::kNe, a, b, yes, no);
  if (comparison == kGt || comparison == kGe) std::swap(a, b);
  return select(comparison == kLt || comparison == kGt ? Predicate::kLt : Predicate::kLe, a, b, yes,
                no);
}

int VectorCodeBuilder::apply(Pointwise op, int a, int b) {
  using enum Pointwise;
  switch (op) {
    case kNeg:
      return step(Op::kXor, {a, number(-0.0F)});
    case kAbs:
      return step(Op::kAnd, {a, step(Op::kConstant, {}, 0x7FFFFFFF)});
    case kAdd:
      return step(Op::kAdd, {a, b});
    case kSub:
      return step(Op::kSub, {a, b});
    case kMul:
      return step(Op::kMul, {a, b});
    case kDiv:
      return step(Op::kDiv, {a, b});
    case kSqrt:
      return step(Op::kSqrt, {a});
    case kRsqrt:
      return step(Op::kDiv, {number(1), step(Op::kSqrt, {a})});
    case kMinimum:
    case kMaximum:
      return select(Predicate::kUnordered, b, b, b,
                    step(op == kMinimum ? Op::kMin : Op::kMax, {b, a}));
    case kExp:
      return exp(a);
    case kTanh:
      return tanh(a);
    case kSigmoid:
      return sigmoid(a);
    case kErf:
      return erf(a);
    case kNdtr:
      return ndtr(a);
    default:
      return step(Op::kMul, {a, ndtr(a)});
  }
}

int VectorCodeBuilder::clamp(int x, float low, float high) {
  return step(Op::kMin, {number(high), step(Op::kMax, {number(low), x})});
}

int VectorCodeBuilder::polynomial(int x, std::span<const float> coefficients) {
  int sum = number(coefficients[0]);
  for (const float coefficient : coefficients.subspan(1))
    sum = step(Op::kMulAdd, {sum, x, number(coefficient)});
  return sum;
}

int VectorCodeBuilder::with_sign_of(int magnitude, int x) {
  return step(Op::kOr, {magnitude, step(Op::kAnd, {x, number(-0.0F)})});
}

VectorCodeBuilder::Exponential VectorCodeBuilder::exponential(int x) {
  const int anchored =
      step(Op::kMulAdd, {x, number(std::numbers::log2e_v<float>), number(kExpAnchor)});
  const int doublings = step(Op::kSub, {anchored, number(kExpAnchor)});
  int r = x;
  for (const float part : kMinusLog2) r = step(Op::kMulAdd, {doublings, number(part), r});
  const int sum = polynomial(r, kExpCoefficients);
  return {doublings, anchored, step(Op::kMulAdd, {sum, step(Op::kMul, {r, r}), r})};
}

int VectorCodeBuilder::exp(int x) {
  const auto [doublings, anchored, rest] = exponential(clamp(x, -104, 89));
  // A softmax has many masked elements, and a product that underflows is slow.
  const int mantissa =
      select(Predicate::kLt, x, number(-104), number(0), step(Op::kAdd, {rest, number(1)}));
  if (code.vector_bytes == 64) return step(Op::kScale, {mantissa, doublings});
  // In two halves, because a float cannot hold every such power.
  const int first = step(Op::kMulAdd, {doublings, number(0.5F), number(kExpAnchor)});
  const int second = step(Op::kAdd, {step(Op::kSub, {anchored, first}), number(kExpAnchor)});
  return step(Op::kMul, {step(Op::kMul, {mantissa, power_of_two(first)}), power_of_two(second)});
}

int VectorCodeBuilder::sigmoid(int x) {
  // Past 88.4 the power is infinite, where the true result is subnormal.
  const Exponential e = exponential(clamp(apply(Pointwise::kNeg, x, x), -87, 89));
  const int power = step(Op::kMul, {step(Op::kAdd, {e.rest, number(1)}), power_of_two(e.anchored)});
  return step(Op::kDiv, {number(1), step(Op::kAdd, {power, number(1)})});
}

int VectorCodeBuilder::tanh(int x) {
  const int twice = step(Op::kAdd, {x, x});
  const Exponential e =
      exponential(step(Op::kMin, {number(20), apply(Pointwise::kAbs, twice, twice)}));
  const int scale = power_of_two(e.anchored);
  const int expm1 = step(Op::kMulAdd, {e.rest, scale, step(Op::kSub, {scale, number(1)})});
  return with_sign_of(step(Op::kDiv, {expm1, step(Op::kAdd, {expm1, number(2)})}), x);
}

/// Beyond |x|. Its exp is the one that GELU's derivative has too.
int VectorCodeBuilder::normal_tail(int x) {
  const int t =
      step(Op::kDiv,
           {number(1), step(Op::kMulAdd, {apply(Pointwise::kAbs, x, x), number(0.3F), number(1)})});
  const int bell = exp(step(Op::kMul, {step(Op::kMul, {x, x}), number(-0.5F)}));
  return step(Op::kMul,
              {step(Op::kMul, {polynomial(t, scalar::normal_tail_coefficients()), t}), bell});
}

int VectorCodeBuilder::ndtr(int x) {
  const int tail = normal_tail(x);
  return select(Predicate::kLt, x, number(0), tail, step(Op::kSub, {number(1), tail}));
}

int VectorCodeBuilder::erf(int x) {
  const int square = step(Op::kMul, {x, x});
  const int near = step(Op::kMul, {polynomial(square, kErfCoefficients), x});
  const int tail = normal_tail(step(Op::kMul, {x, number(std::numbers::sqrt2_v<float>)}));
  const int far = with_sign_of(step(Op::kMulAdd, {tail, number(-2), number(1)}), x);
  return select(Predicate::kLt, square, number(kErfLimit), near, far);
}

}  // namespace restride::cpu
