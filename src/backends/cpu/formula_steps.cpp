#include "backends/cpu/formula_steps.h"

#include <algorithm>
#include <optional>

#include "backends/cpu/chain_plan.h"
#include "backends/cpu/evaluator.h"

namespace restride::cpu {
namespace {

using Array = FormulaSteps::Array;
using Step = FormulaSteps::Step;
using Kind = Instruction::Kind;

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

  FormulaSteps plan(bool uses_chains) {
    // From the result back, each value picks what it reads, so that what a kernel absorbs is left
    // out.
    std::vector<bool> is_needed(formula_.size());
    is_needed.back() = true;
    for (int i = static_cast<int>(formula_.size()) - 1; i >= 0; --i) {
      if (!is_needed[i]) continue;
      const std::span<const int> operands = formula_[i].operands();
      std::optional<ChainPlan> chain = uses_chains ? plan_chain(formula_, users_, i) : std::nullopt;
      recipes_[i] = chain ? std::move(*chain) : Recipe{{}, {operands.begin(), operands.end()}};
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
  /// Without links, a single op.
  using Recipe = ChainPlan;

  Array add_step(Step step, DType dtype) {
    const Array output{Array::Kind::kRegister, out_.num_registers++, itemsize(dtype)};
    out_.widest_element_bytes = std::max(out_.widest_element_bytes, output.element_bytes);
    step.arrays.insert(step.arrays.begin(), output);
    out_.most_arrays = std::max(out_.most_arrays, step.arrays.size());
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
    Step step{.chain = recipe.links};
    for (const int input : recipe.inputs) step.arrays.push_back(arrays_[input]);
    if (!step.chain.empty()) return add_step(std::move(step), dtype);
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

FormulaSteps plan_steps(const Formula& formula, const Kernels& kernels, bool uses_chains) {
  FormulaSteps plan =
      StepPlanner(formula, kernels).plan(uses_chains && kernels.run_chain != nullptr);
  reuse_registers(plan);
  return plan;
}

}  // namespace restride::cpu
