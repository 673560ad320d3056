#include "backends/gpu/step_writer.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/check.h"
#include "core/dtype_traits.h"

namespace restride::gpu {
namespace {

Step step_of(Step::Kind kind, DType dtype, int result, std::array<int, 3> operands = {}) {
  Step step{.kind = kind,
            .dtype = dtype,
            .size_bytes = static_cast<uint8_t>(itemsize(dtype)),
            .result = static_cast<uint8_t>(result)};
  std::ranges::copy(operands, step.operands.begin());
  return step;
}

Step constant_step(const Instruction& constant, int result) {
  Step step = step_of(Step::Kind::kConstant, constant.dtype, result);
  step.value = std::bit_cast<std::array<uint32_t, 4>>(constant.value);
  return step;
}

Step load_step(const BodyInput& input, uint32_t operand, int result) {
  Step step = step_of(Step::Kind::kLoad, input.dtype, result);
  step.access = input.access;
  step.index = operand;
  return step;
}

Step store_step(const Body& body, uint32_t output, int value) {
  Step step = step_of(Step::Kind::kStore, body.output_dtype, 0, {value});
  step.access = body.output_access;
  step.index = output;
  return step;
}

Step cast_step(DType from, DType to, int result, int value) {
  Step step = step_of(Step::Kind::kCast, from, result, {value});
  step.cast_to = to;
  return step;
}

Step pointwise_step(Pointwise op, DType dtype, int result, std::array<int, 3> operands,
                    Step::Kind kind = Step::Kind::kPointwise) {
  Step step = step_of(kind, dtype, result, operands);
  step.op = op;
  return step;
}

void write_reduction(const Assignment& assignment, const Body& body, std::vector<Step>& steps) {
  enum Register : uint8_t { kTotal, kTerm, kNumber };
  const BodyInput& input = body.inputs[0];
  const Reducer& reducer = *body.reducer;
  const DType wide = accumulator_of(input.dtype);
  const auto scale = [&](Pointwise op, int value) {
    steps.push_back(constant_step(assignment.formula[op == Pointwise::kMul ? 0 : 1], kNumber));
    steps.push_back(pointwise_step(op, wide, value, {value, kNumber},
                                   is_complex(wide) ? Step::Kind::kScale : Step::Kind::kPointwise));
  };
  const auto load_term = [&](int value) {
    steps.push_back(load_step(input, Step::kCurrentSource, value));
    if (wide != input.dtype) steps.push_back(cast_step(input.dtype, wide, value, value));
    if (reducer.multiplies) scale(Pointwise::kMul, value);
  };
  load_term(kTotal);
  const auto loop = static_cast<uint32_t>(steps.size());
  steps.push_back({.kind = Step::Kind::kNextSource});
  load_term(kTerm);
  const ReduceOp op = accumulating_op(reducer.op, input.dtype);
  const Step::Kind bitwise = op == ReduceOp::kBand
                                 ? Step::Kind::kAnd
                                 : (op == ReduceOp::kBor ? Step::Kind::kOr : Step::Kind::kXor);
  steps.push_back(op >= ReduceOp::kBand
                      ? step_of(bitwise, wide, kTotal, {kTotal, kTerm})
                      : pointwise_step(pointwise_of(op), wide, kTotal, {kTotal, kTerm}));
  steps.push_back({.kind = Step::Kind::kJump, .index = loop});
  steps[loop].index = static_cast<uint32_t>(steps.size());
  if (reducer.divides) scale(Pointwise::kDiv, kTotal);
  if (wide != body.output_dtype)
    steps.push_back(cast_step(wide, body.output_dtype, kTotal, kTotal));
  steps.push_back(store_step(body, 0, kTotal));
}

/// Computes each value just before its first use, the most demanding operand first.
class FormulaSteps {
 public:
  /// Values that take no more than `most_redone` steps are not kept between their uses.
  FormulaSteps(const Assignment& assignment, const Body& body, int most_redone,
               std::vector<Step>& steps)
      : formula_(assignment.formula), body_(body), steps_(steps), values_(formula_.size()) {
    for (size_t i = 0; i < formula_.size(); ++i) {
      Value& value = values_[i];
      for (const int operand : formula_[i].operands()) {
        ++values_[operand].uses;
        value.steps = std::min(value.steps + values_[operand].steps, most_redone + 1);
        const int own = values_[operand].demand;
        value.demand = own == value.demand ? own + 1 : std::max(own, value.demand);
      }
      value.is_redone = value.steps <= most_redone;
    }
    for (const int result : body.results) ++values_[result].uses;
  }

  /// False if the registers are too few. Every load comes before the first store.
  bool write() {
    std::vector<int> places;
    places.reserve(body_.results.size());
    for (const int result : body_.results) places.push_back(compute(result));
    for (size_t i = 0; i < places.size(); ++i) steps_.push_back(store_step(body_, i, places[i]));
    return fits_;
  }

 private:
  struct Value {
    int uses = 0;
    /// About how many registers it takes to compute.
    int demand = 0;
    int steps = 1;
    bool is_redone = false;
    std::optional<int> place{};
  };

  int compute(int number) {  // NOLINT(misc-no-recursion): a graph's depth is limited
    if (values_[number].place) return *values_[number].place;
    const Instruction& instruction = formula_[number];
    const std::span<const int> operands = instruction.operands();
    std::vector<size_t> order(operands.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](size_t i) { return values_[operands[i]].demand; });
    std::array<int, 3> places{};
    for (const size_t i : order) places[i] = compute(operands[i]);
    for (size_t i = 0; i < operands.size(); ++i) {
      Value& operand = values_[operands[i]];
      if (operand.is_redone || --operand.uses == 0) is_taken_[places[i]] = false;
    }
    const int place = take_register();
    if (!values_[number].is_redone) values_[number].place = place;
    steps_.push_back(step_for(instruction, place, places));
    return place;
  }

  int take_register() {
    auto* const found = std::ranges::find(is_taken_, false);
    fits_ = fits_ && found != is_taken_.end();
    if (!fits_) return 0;
    *found = true;
    return static_cast<int>(found - is_taken_.begin());
  }

  Step step_for(const Instruction& instruction, int place, std::array<int, 3> operands) const {
    if (instruction.kind == Instruction::Kind::kConstant) return constant_step(instruction, place);
    if (instruction.kind == Instruction::Kind::kLoad) {
      return load_step(body_.inputs[instruction.args[0]],
                       body_.results.size() + instruction.args[0], place);
    }
    const DType dtype = formula_[instruction.operands().back()].dtype;
    return instruction.kind == Instruction::Kind::kCast
               ? cast_step(dtype, instruction.dtype, place, operands[0])
               : pointwise_step(instruction.op, dtype, place, operands);
  }

  const Formula& formula_;
  const Body& body_;
  std::vector<Step>& steps_;
  std::vector<Value> values_;
  std::array<bool, kNumRegisters> is_taken_{};
  bool fits_ = true;
};

}  // namespace

std::vector<Step> write_steps(const Assignment& assignment, const Body& body) {
  std::vector<Step> steps = {store_step(body, 0, 0)};
  if (body.reducer) {
    write_reduction(assignment, body, steps);
  } else if (std::ranges::none_of(std::array{0, 2, 8, 64}, [&](int most_redone) {
               steps.resize(1);
               return FormulaSteps(assignment, body, most_redone, steps).write();
             })) {
    fail<DeviceError>(
        "an expression needs more than {} intermediate values at a time, which is this device's "
        "limit; fuse it in parts",
        kNumRegisters);
  }
  steps.push_back({.kind = Step::Kind::kEnd});
  return steps;
}

}  // namespace restride::gpu
