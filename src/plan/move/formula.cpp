#include "plan/move/formula.h"

#include <fmt/core.h>

#include <utility>

#include "core/numbers/dtype_traits.h"

namespace restride::plan {

using Kind = Instruction::Kind;

std::span<const int> Instruction::operands() const {
  if (kind == Kind::kPointwise) return std::span(args).first(arity(op));
  return std::span(args).first(kind == Kind::kCast ? 1 : 0);
}

std::string summarize(const Formula& formula) {
  std::map<std::string_view, int> counts;
  for (const Instruction& instruction : formula) {
    if (instruction.kind == Kind::kPointwise) ++counts[to_string(instruction.op)];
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
  const bool undoes_widening = from.kind == Kind::kCast && from.dtype == DType::kFloat32 &&
                               is_minifloat(dtype) && dtype_of(from.args[0]) == dtype;
  return undoes_widening ? from.args[0]
                         : add({.kind = Kind::kCast, .dtype = dtype, .args = {value}});
}

bool FormulaBuilder::is_negation(int value) const {
  return all_[value].kind == Kind::kPointwise && all_[value].op == Pointwise::kNeg &&
         is_floating(all_[value].dtype);
}

int FormulaBuilder::apply(Pointwise op, std::array<int, 3> args, DType dtype) {
  const auto [a, b, c] = args;
  if (op == Pointwise::kGt || op == Pointwise::kGe) {
    return apply(op == Pointwise::kGt ? Pointwise::kLt : Pointwise::kLe, {b, a}, dtype);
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
