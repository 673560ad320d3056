#include "backends/cpu/formulas/kernel_calls.h"

#include <algorithm>
#include <optional>

#include "backends/cpu/formulas/chain_plan.h"
#include "backends/cpu/formulas/evaluator.h"

namespace restride::cpu {
namespace {

using Array = KernelCalls::Array;
using Call = KernelCalls::Call;
using Kind = plan::Instruction::Kind;

/// Gives every value a register of its own; `reuse_registers` then packs them.
class CallPlanner {
 public:
  CallPlanner(const plan::Formula& formula, const Kernels& kernels)
      : formula_(formula),
        kernels_(kernels),
        users_(formula.size()),
        recipes_(formula.size()),
        arrays_(formula.size()) {
    for (const plan::Instruction& instruction : formula) {
      for (const int operand : instruction.operands()) ++users_[operand];
    }
  }

  KernelCalls plan(bool uses_chains) {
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
      out_.calls.back().arrays[0] = result;
    } else {
      out_.calls.push_back({.arrays = {result, arrays_.back()}});
    }
    return std::move(out_);
  }

 private:
  /// Without links, a single op.
  using Recipe = ChainPlan;

  Array add_call(Call call, DType dtype) {
    const Array output{Array::Kind::kRegister, out_.num_registers++, itemsize(dtype)};
    out_.widest_element_bytes = std::max(out_.widest_element_bytes, output.element_bytes);
    call.arrays.insert(call.arrays.begin(), output);
    out_.most_arrays = std::max(out_.most_arrays, call.arrays.size());
    out_.calls.push_back(std::move(call));
    return output;
  }

  Array cast(Array array, DType from, DType to) {
    for (const CastCall call : plan_casts(from, to, kernels_)) {
      array = add_call({.cast = call.run, .arrays = {array}}, call.to);
    }
    return array;
  }

  Array emit(const plan::Instruction& instruction, const Recipe& recipe) {
    const DType dtype = instruction.dtype;
    if (instruction.kind == Kind::kLoad)
      return {Array::Kind::kSource, instruction.args[0], itemsize(dtype)};
    if (instruction.kind == Kind::kConstant) {
      out_.constants.push_back({instruction.value, itemsize(dtype)});
      return {Array::Kind::kConstant, static_cast<int>(out_.constants.size()) - 1, itemsize(dtype)};
    }
    Call call{.chain = recipe.links};
    for (const int input : recipe.inputs) call.arrays.push_back(arrays_[input]);
    if (!call.chain.empty()) return add_call(std::move(call), dtype);
    DType from = formula_[recipe.inputs.back()].dtype;
    if (instruction.kind == Kind::kCast) return cast(call.arrays[0], from, dtype);
    Pointwise op = instruction.op;
    if (from == DType::kBool) {
      // As 0 and 1, where a sum is their maximum.
      for (Array& array : call.arrays) array = cast(array, from, DType::kUInt8);
      from = DType::kUInt8;
      if (op == Pointwise::kAdd) op = Pointwise::kMaximum;
    }
    call.map = kernels_.find_map(op, from);
    return add_call(std::move(call), dtype);
  }

  const plan::Formula& formula_;
  const Kernels& kernels_;
  std::vector<int> users_;
  std::vector<Recipe> recipes_;
  std::vector<Array> arrays_;
  KernelCalls out_;
};

/// A call's output never shares a register with its inputs, whose elements may be smaller.
void reuse_registers(KernelCalls& plan) {
  std::vector<int> uses_left(plan.num_registers);
  for (const Call& call : plan.calls) {
    for (const Array& input : std::span(call.arrays).subspan(1)) {
      if (input.kind == Array::Kind::kRegister) ++uses_left[input.index];
    }
  }
  std::vector<int> assigned(plan.num_registers);
  std::vector<int> spare;
  plan.num_registers = 0;
  for (Call& call : plan.calls) {
    if (Array& output = call.arrays[0]; output.kind == Array::Kind::kRegister) {
      if (spare.empty()) spare.push_back(plan.num_registers++);
      output.index = assigned[output.index] = spare.back();
      spare.pop_back();
    }
    for (Array& input : std::span(call.arrays).subspan(1)) {
      if (input.kind != Array::Kind::kRegister) continue;
      if (--uses_left[input.index] == 0) spare.push_back(assigned[input.index]);
      input.index = assigned[input.index];
    }
  }
}

}  // namespace

KernelCalls plan_calls(const plan::Formula& formula, const Kernels& kernels, bool uses_chains) {
  KernelCalls plan =
      CallPlanner(formula, kernels).plan(uses_chains && kernels.run_chain != nullptr);
  reuse_registers(plan);
  return plan;
}

}  // namespace restride::cpu
