#include "backends/cpu/formula_steps.h"

#include <algorithm>
#include <optional>

#include "backends/cpu/evaluator.h"

namespace restride::cpu {
namespace {

using Array = FormulaSteps::Array;
using Step = FormulaSteps::Step;
using Kind = Instruction::Kind;

bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

/// Gives every value a register of its own; `reuse_registers` then packs them.
class StepPlanner {
 public:
  StepPlanner(const Formula& formula, const Kernels& kernels)
      : formula_(formula),
        kernels_(kernels),
        users_(formula.size()),
        recipes_(formula.size()),
        arrays_(formula.size()) {
    for (const Instruction& instruction : formula) {
      for (const int operand : instruction.operands()) ++users_[operand];
    }
  }

  FormulaSteps plan() {
    // From the result back, each value picks what it reads, so that what a kernel absorbs is left
    // out.
    std::vector<bool> is_needed(formula_.size());
    is_needed.back() = true;
    for (int i = static_cast<int>(formula_.size()) - 1; i >= 0; --i) {
      if (!is_needed[i]) continue;
      recipes_[i] = recipe_for(i);
      for (const int input : recipes_[i].inputs) is_needed[input] = true;
    }
    for (size_t i = 0; i < formula_.size(); ++i) {
      if (is_needed[i]) arrays_[i] = emit(formula_[i], recipes_[i]);
    }
    Array result = arrays_.back();
    result.kind = Array::Kind::kResult;
    if (arrays_.back().kind == Array::Kind::kRegister) {
      out_.steps.back().arrays[0] = result;
    } else {
      out_.steps.push_back({.arrays = {result, arrays_.back()}});
    }
    return std::move(out_);
  }

 private:
  struct Recipe {
    std::vector<int> inputs;
    RowsFn arithmetic = nullptr;
  };

  bool is_arithmetic(int value) const {
    const Instruction& instruction = formula_[value];
    return kernels_.find_arithmetic != nullptr && instruction.kind == Kind::kPointwise &&
           instruction.dtype == DType::kFloat32 && instruction.op >= Pointwise::kAdd &&
           instruction.op <= Pointwise::kDiv;
  }

  /// The half float that `value` widens, if it is of the one kind that a kernel can read.
  std::optional<int> narrow_source(int value, DType& narrow) const {
    if (formula_[value].kind != Kind::kCast) return std::nullopt;
    const int source = formula_[value].args[0];
    const DType dtype = formula_[source].dtype;
    if (!is_half(dtype) || (is_half(narrow) && narrow != dtype)) return std::nullopt;
    narrow = dtype;
    return source;
  }

  TermKind add_term(int value, bool takes_products, DType& narrow, Recipe& recipe) const {
    const Instruction& instruction = formula_[value];
    if (takes_products && users_[value] == 1 && is_arithmetic(value) &&
        instruction.op == Pointwise::kMul) {
      const std::optional<int> a = narrow_source(instruction.args[0], narrow);
      const std::optional<int> b = narrow_source(instruction.args[1], narrow);
      if (a.has_value() == b.has_value()) {
        recipe.inputs.insert(recipe.inputs.end(),
                             {a.value_or(instruction.args[0]), b.value_or(instruction.args[1])});
        return {.is_narrow = a.has_value(), .is_product = true};
      }
    }
    const std::optional<int> source = narrow_source(value, narrow);
    recipe.inputs.push_back(source.value_or(value));
    return {.is_narrow = source.has_value()};
  }

  Recipe recipe_for(int value) const {
    const Instruction& instruction = formula_[value];
    const bool narrows = instruction.kind == Kind::kCast && is_half(instruction.dtype) &&
                         users_[instruction.args[0]] == 1 && is_arithmetic(instruction.args[0]);
    if (!narrows && !is_arithmetic(value)) {
      return {{instruction.operands().begin(), instruction.operands().end()}};
    }
    const Instruction& sum = narrows ? formula_[instruction.args[0]] : instruction;
    DType narrow = narrows ? instruction.dtype : DType::kFloat32;  // Until a half float is met.
    Recipe recipe;
    const TermKind a = add_term(sum.args[0], sum.op <= Pointwise::kSub, narrow, recipe);
    const TermKind b = add_term(sum.args[1], sum.op <= Pointwise::kSub, narrow, recipe);
    recipe.arithmetic = kernels_.find_arithmetic(
        {sum.op, is_half(narrow) ? narrow : DType::kBFloat16, narrows, a, b});
    return recipe;
  }

  Array add_step(Step step, DType dtype) {
    const Array output{Array::Kind::kRegister, out_.num_registers++, itemsize(dtype)};
    out_.widest_element_bytes = std::max(out_.widest_element_bytes, output.element_bytes);
    step.arrays.insert(step.arrays.begin(), output);
    out_.steps.push_back(std::move(step));
    return output;
  }

  Array cast(Array array, DType from, DType to) {
    for (const CastStep step : plan_casts(from, to, kernels_)) {
      array = add_step({.cast = step.run, .arrays = {array}}, step.to);
    }
    return array;
  }

  Array emit(const Instruction& instruction, const Recipe& recipe) {
    const DType dtype = instruction.dtype;
    if (instruction.kind == Kind::kLoad)
      return {Array::Kind::kSource, instruction.args[0], itemsize(dtype)};
    if (instruction.kind == Kind::kConstant) {
      out_.constants.push_back({instruction.value, itemsize(dtype)});
      return {Array::Kind::kConstant, static_cast<int>(out_.constants.size()) - 1, itemsize(dtype)};
    }
    Step step{.arithmetic = recipe.arithmetic};
    for (const int input : recipe.inputs) step.arrays.push_back(arrays_[input]);
    if (step.arithmetic != nullptr) return add_step(std::move(step), dtype);
    DType from = formula_[recipe.inputs.back()].dtype;
    if (instruction.kind == Kind::kCast) return cast(step.arrays[0], from, dtype);
    Pointwise op = instruction.op;
    if (from == DType::kBool) {
      // As 0 and 1, where a sum is their maximum.
      for (Array& array : step.arrays) array = cast(array, from, DType::kUInt8);
      from = DType::kUInt8;
      if (op == Pointwise::kAdd) op = Pointwise::kMaximum;
    }
    step.map = kernels_.find_map(op, from);
    return add_step(std::move(step), dtype);
  }

  const Formula& formula_;
  const Kernels& kernels_;
  std::vector<int> users_;
  std::vector<Recipe> recipes_;
  std::vector<Array> arrays_;
  FormulaSteps out_;
};

/// A step's output never shares a register with its inputs, whose elements may be smaller.
void reuse_registers(FormulaSteps& plan) {
  std::vector<int> uses_left(plan.num_registers);
  for (const Step& step : plan.steps) {
    for (const Array& input : std::span(step.arrays).subspan(1)) {
      if (input.kind == Array::Kind::kRegister) ++uses_left[input.index];
    }
  }
  std::vector<int> assigned(plan.num_registers);
  std::vector<int> spare;
  plan.num_registers = 0;
  for (Step& step : plan.steps) {
    if (Array& output = step.arrays[0]; output.kind == Array::Kind::kRegister) {
      if (spare.empty()) spare.push_back(plan.num_registers++);
      output.index = assigned[output.index] = spare.back();
      spare.pop_back();
    }
    for (Array& input : std::span(step.arrays).subspan(1)) {
      if (input.kind != Array::Kind::kRegister) continue;
      if (--uses_left[input.index] == 0) spare.push_back(assigned[input.index]);
      input.index = assigned[input.index];
    }
  }
}

}  // namespace

FormulaSteps plan_steps(const Formula& formula, const Kernels& kernels) {
  FormulaSteps plan = StepPlanner(formula, kernels).plan();
  reuse_registers(plan);
  return plan;
}

}  // namespace restride::cpu
