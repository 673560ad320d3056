#include "backends/cpu/formulas/chain_plan.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace restride::cpu {
namespace {

using Kind = plan::Instruction::Kind;
using Op = Link::Op;
using Form = Link::Form;

bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

Form form_of(DType dtype) {
  if (dtype == DType::kFloat32) return Form::kFloat32;
  return dtype == DType::kFloat16 ? Form::kFloat16 : Form::kBFloat16;
}

bool is_arithmetic(const plan::Instruction& instruction) {
  using enum Pointwise;
  const Pointwise op = instruction.op;
  return instruction.kind == Kind::kPointwise && instruction.dtype == DType::kFloat32 &&
         (op == kNeg || op == kAdd || op == kSub || op == kMul || op == kDiv);
}

/// For an accumulator that holds the first operand, or else the second.
Op op_for(Pointwise op, bool holds_first) {
  if (op == Pointwise::kSub) return holds_first ? Op::kSub : Op::kSubFrom;
  if (op == Pointwise::kDiv) return holds_first ? Op::kDiv : Op::kDivInto;
  return op == Pointwise::kAdd ? Op::kAdd : Op::kMul;
}

class ChainPlanner {
 public:
  ChainPlanner(const plan::Formula& formula, std::span<const int> users, const std::vector<bool>& is_one_per_row)
      : formula_(formula), users_(users), is_one_per_row_(is_one_per_row) {}

  ChainPlan plan(int arithmetic, DType result) {
    accumulate_op(arithmetic, 0);
    plan_.links.push_back({Op::kStore, form_of(result)});
    const bool pairs = std::ranges::all_of(plan_.links, [](const Link& link) {
      return link.form != Form::kFloat32 && link.form != Form::kFloat16 && !std::isnan(link.number);
    });
    for (Link& link : plan_.links) {
      if (pairs && link.form == Form::kBFloat16) link.form = Form::kPairedBFloat16;
    }
    return std::move(plan_);
  }

 private:
  bool is_absorbed(int value) const { return users_[value] == 1 && is_arithmetic(formula_[value]); }

  /// The half float that `value` widens, or else itself.
  int stored(int value) const {
    const plan::Instruction& instruction = formula_[value];
    const bool widens =
        instruction.kind == Kind::kCast && is_half(formula_[instruction.args[0]].dtype);
    return widens ? instruction.args[0] : value;
  }

  int array_of(int value) {
    std::vector<int>& inputs = plan_.inputs;
    auto found = std::ranges::find(inputs, stored(value));
    if (found == inputs.end()) found = inputs.insert(found, stored(value));
    return static_cast<int>(found - inputs.begin()) + 1;
  }

  Form form_of_operand(int value) const {
    if (is_one_per_row_[value]) return Form::kEachRow;
    return formula_[value].kind == Kind::kConstant ? Form::kNumber
                                                   : form_of(formula_[stored(value)].dtype);
  }

  bool multiplies_arrays(int value) const {
    const auto [a, b, unused] = formula_[value].args;
    return formula_[value].op == Pointwise::kMul && !is_absorbed(a) && !is_absorbed(b) &&
           form_of_operand(a) == form_of_operand(b) && form_of_operand(a) < Form::kNumber;
  }

  void link_operand(Op op, int value) {
    Link link{op, form_of_operand(value)};
    if (link.form == Form::kNumber) {
      std::memcpy(&link.number, formula_[value].value.data(), sizeof(float));
    } else {
      link.first = array_of(value);
    }
    plan_.links.push_back(link);
  }

  void link_product(Op op, int value) {
    const auto [a, b, unused] = formula_[value].args;
    plan_.links.push_back({op, form_of_operand(a), array_of(a), array_of(b)});
  }

  /// Slots below `slot` are taken.
  void accumulate(int value, int slot) {
    if (is_absorbed(value)) return accumulate_op(value, slot);
    link_operand(Op::kLoad, value);
  }

  void accumulate_op(int value, int slot) {
    if (multiplies_arrays(value)) return link_product(Op::kLoadProduct, value);
    const Pointwise op = formula_[value].op;
    const auto [a, b, unused] = formula_[value].args;
    if (op == Pointwise::kNeg) {
      accumulate(a, slot);
      plan_.links.push_back({.op = Op::kMul, .form = Form::kNumber, .number = -1});
    } else if (is_absorbed(b) && (op == Pointwise::kAdd || op == Pointwise::kSub) &&
               multiplies_arrays(b)) {
      accumulate(a, slot);
      link_product(op == Pointwise::kAdd ? Op::kAddProduct : Op::kSubProduct, b);
    } else if (is_absorbed(b) && !is_absorbed(a)) {
      accumulate(b, slot);
      link_operand(op_for(op, /*holds_first=*/false), a);
    } else if (is_absorbed(b) && slot < kSavedSlots) {
      accumulate(a, slot);
      plan_.links.push_back({Op::kStore, Form::kSaved, slot});
      accumulate(b, slot + 1);
      plan_.links.push_back({op_for(op, /*holds_first=*/false), Form::kSaved, slot});
    } else {
      accumulate(a, slot);
      link_operand(op_for(op, /*holds_first=*/true), b);
    }
  }

  const plan::Formula& formula_;
  std::span<const int> users_;
  const std::vector<bool>& is_one_per_row_;
  ChainPlan plan_;
};

}  // namespace

std::optional<ChainPlan> plan_chain(const plan::Formula& formula, std::span<const int> users,
                                    const std::vector<bool>& is_one_per_row, int value) {
  const plan::Instruction& last = formula[value];
  const bool rounds = last.kind == Kind::kCast && is_half(last.dtype) && users[last.args[0]] == 1;
  const int arithmetic = rounds ? last.args[0] : value;
  if (!is_arithmetic(formula[arithmetic])) return std::nullopt;
  return ChainPlanner(formula, users, is_one_per_row).plan(arithmetic, last.dtype);
}

}  // namespace restride::cpu
