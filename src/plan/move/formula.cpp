#include "plan/move/formula.h"

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "core/numbers/dtype_traits.h"

namespace restride::plan {

using Kind = Instruction::Kind;

std::span<const int> Instruction::operands() const {
  if (kind == Kind::kPointwise) return std::span(args).first(arity(op));
  if (kind == Kind::kReduce) return std::span(args).first(2);
  return std::span(args).first(kind == Kind::kCast ? 1 : 0);
}

ElementBytes identity_of(Pointwise op, DType dtype) {
  if (op == Pointwise::kAdd) return {};
  const bool is_greatest = op == Pointwise::kMinimum;
  if (is_floating(dtype)) return encode_element(dtype, is_greatest ? HUGE_VAL : -HUGE_VAL);
  if (dtype == DType::kUInt64) return encode_element(dtype, is_greatest ? UINT64_MAX : 0);
  return encode_element(dtype, is_greatest ? INT64_MAX : INT64_MIN);
}

std::string summarize(const Formula& formula) {
  std::map<std::string_view, int> counts;
  for (const Instruction& instruction : formula) {
    if (instruction.kind == Kind::kPointwise) ++counts[to_string(instruction.op)];
    if (instruction.kind != Kind::kReduce) continue;
    const std::string_view extreme = instruction.op == Pointwise::kMinimum ? "amin" : "amax";
    ++counts[instruction.op == Pointwise::kAdd ? "sum" : extreme];
  }
  std::string text;
  for (const auto& [name, count] : counts) {
    text += fmt::format("{}{}{}", text.empty() ? "" : ", ",
                        count > 1 ? fmt::format("{} ", count) : "", name);
  }
  return text.empty() ? "cast" : text;
}

int FormulaBuilder::add(const Instruction& instruction) {
  const auto [entry, added] = numbers_.emplace(instruction, static_cast<int>(all_.size()));
  if (added) all_.push_back(instruction);
  return entry->second;
}

int FormulaBuilder::load(int source, DType dtype) {
  return add({.kind = Kind::kLoad, .dtype = dtype, .args = {source}});
}

int FormulaBuilder::constant(const ElementBytes& value, DType dtype) {
  return add({.kind = Kind::kConstant, .dtype = dtype, .value = value});
}

int FormulaBuilder::cast(int value, DType dtype) {
  const Instruction from = all_[value];
  if (from.dtype == dtype) return value;
  if (from.kind == Kind::kConstant) {
    return constant(encode_element(dtype, decode_element(from.dtype, from.value.data())), dtype);
  }
  const bool undoes_widening =
      from.kind == Kind::kCast && dtype_of(from.args[0]) == dtype &&
      (dtype == DType::kBool || (from.dtype == DType::kFloat32 && is_minifloat(dtype)));
  return undoes_widening ? from.args[0]
                         : add({.kind = Kind::kCast, .dtype = dtype, .args = {value}});
}

bool FormulaBuilder::is_negation(int value) const {
  return all_[value].kind == Kind::kPointwise && all_[value].op == Pointwise::kNeg &&
         is_floating(all_[value].dtype);
}

int FormulaBuilder::rewrite(Pointwise op, int a, int b) {
  using enum Pointwise;
  const DType own = dtype_of(a);
  const auto test = [&](Pointwise how, int x, int y) { return apply(how, {x, y}, DType::kBool); };
  const auto truth = [&](int x) { return cast(x, DType::kBool); };
  switch (op) {
    case kGt:
      return test(kLt, b, a);
    case kGe:
      return test(kLe, b, a);
    case kBitwiseNot:
      return apply(kBitwiseXor, {a, cast(number(-1, DType::kInt64), own)}, own);
    case kLogicalNot:
      return test(kEq, a, number(0, own));
    case kLogicalAnd:
      return test(kBitwiseAnd, truth(a), truth(b));
    case kLogicalOr:
      return test(kBitwiseOr, truth(a), truth(b));
    case kLogicalXor:
      return test(kBitwiseXor, truth(a), truth(b));
    case kIsnan:
      return test(kNe, a, a);
    case kIsinf:
      return is_floating(own) ? test(kEq, apply(kAbs, {a}, own), number(HUGE_VAL, own))
                              : number(0, DType::kBool);
    case kSign:
      return apply(
          kSub, {cast(test(kLt, number(0, own), a), own), cast(test(kLt, a, number(0, own)), own)},
          own);
    case kReciprocal:
      return apply(kDiv, {number(1, own), a}, own);
    case kRelu:
      return apply(kMaximum, {a, number(0, own)}, own);
    default:
      return apply(kMul, {a, apply(kSigmoid, {a}, own)}, own);
  }
}

/// The exponents for which PyTorch too calls no `pow`.
std::optional<int> FormulaBuilder::simple_power(int base, int exponent) {
  using enum Pointwise;
  const DType dtype = dtype_of(base);
  if (all_[exponent].kind != Kind::kConstant || !is_floating(dtype)) return std::nullopt;
  const double power = std::get<double>(decode_element(dtype, all_[exponent].value.data()).value);
  if (power == 0) return number(1, dtype);
  if (power == 1) return base;
  if (power == 2) return apply(kMul, {base, base}, dtype);
  if (power == 3) return apply(kMul, {apply(kMul, {base, base}, dtype), base}, dtype);
  if (std::abs(power) == 0.5) return apply(power > 0 ? kSqrt : kRsqrt, {base}, dtype);
  if (power == -1) return apply(kReciprocal, {base}, dtype);
  if (power == -2) return apply(kReciprocal, {apply(kMul, {base, base}, dtype)}, dtype);
  return std::nullopt;
}

int FormulaBuilder::reduce(Pointwise op, int value) {
  const DType own = dtype_of(value);
  const DType wide = is_floating(own) || own == DType::kUInt64 ? own : DType::kInt64;
  return cast(add({.kind = Kind::kReduce,
                   .op = op,
                   .dtype = wide,
                   .args = {cast(value, wide), constant(identity_of(op, wide), wide)}}),
              own);
}

int FormulaBuilder::apply(Pointwise op, std::array<int, 3> args, DType dtype) {
  const auto [a, b, c] = args;
  if (op != Pointwise::kWhere && dtype_of(a) == DType::kBool) {
    if (op == Pointwise::kBitwiseNot) op = Pointwise::kLogicalNot;
    for (int i = 0; i < arity(op); ++i) args[i] = cast(args[i], DType::kUInt8);
    return cast(apply(op, args, traits_of(op).compares ? dtype : DType::kUInt8), dtype);
  }
  if (traits_of(op).is_rewritten) return rewrite(op, a, b);
  if (traits_of(op).rounds && !is_floating(dtype)) return a;
  if (op == Pointwise::kPow) {
    if (const std::optional<int> simple = simple_power(a, b)) return *simple;
  }
  // Negations move outward until a sum absorbs them. Each of these keeps every bit but a NaN's.
  if (op == Pointwise::kNeg && is_negation(a)) return all_[a].args[0];
  if (op == Pointwise::kMul && (is_negation(a) || is_negation(b))) {
    int& negated = args[is_negation(a) ? 0 : 1];
    negated = all_[negated].args[0];
    return apply(Pointwise::kNeg, {apply(op, args, dtype)}, dtype);
  }
  if ((op == Pointwise::kAdd || op == Pointwise::kSub) && is_negation(b)) {
    return apply(op == Pointwise::kAdd ? Pointwise::kSub : Pointwise::kAdd, {a, all_[b].args[0]},
                 dtype);
  }
  if (op == Pointwise::kAdd && is_negation(a)) {
    return apply(Pointwise::kSub, {b, all_[a].args[0]}, dtype);
  }
  return add({.kind = Kind::kPointwise, .op = op, .dtype = dtype, .args = args});
}

Formula pruned(const Formula& all, int result) {
  std::vector<bool> is_needed(result + 1);
  is_needed[result] = true;
  for (int i = result; i >= 0; --i) {
    for (const int operand : all[i].operands())
      is_needed[operand] = is_needed[operand] || is_needed[i];
  }
  Formula formula;
  std::vector<int> renumbered(result + 1);
  for (int i = 0; i <= result; ++i) {
    if (!is_needed[i]) continue;
    renumbered[i] = static_cast<int>(formula.size());
    Instruction& instruction = formula.emplace_back(all[i]);
    for (size_t a = 0; a < instruction.operands().size(); ++a) {
      instruction.args[a] = renumbered[instruction.args[a]];
    }
  }
  return formula;
}

}  // namespace restride::plan
