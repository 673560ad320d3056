#include "backends/gpu/formulas/micro_op_writer.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"

namespace restride::gpu {
namespace {

MicroOp micro_op_of(MicroOp::Kind kind, DType dtype, int result, std::array<int, 3> operands = {}) {
  MicroOp micro_op{.kind = kind,
                   .dtype = dtype,
                   .size_bytes = static_cast<uint8_t>(itemsize(dtype)),
                   .result = static_cast<uint8_t>(result)};
  std::ranges::copy(operands, micro_op.operands.begin());
  return micro_op;
}

MicroOp constant_op(const plan::Instruction& constant, int result) {
  MicroOp micro_op = micro_op_of(MicroOp::Kind::kConstant, constant.dtype, result);
  micro_op.value = std::bit_cast<std::array<uint32_t, 4>>(constant.value);
  return micro_op;
}

MicroOp load_op(const BodyInput& input, uint32_t operand, int result) {
  MicroOp micro_op = micro_op_of(MicroOp::Kind::kLoad, input.dtype, result);
  micro_op.access = input.access;
  micro_op.index = operand;
  return micro_op;
}

MicroOp store_op(const Body& body, uint32_t output, int value) {
  const BodyInput place =
      body.team ? body.team->outputs[output] : BodyInput{body.output_dtype, body.output_access};
  MicroOp micro_op = micro_op_of(MicroOp::Kind::kStore, place.dtype, 0, {value});
  micro_op.access = place.access;
  micro_op.index = output;
  return micro_op;
}

MicroOp cast_op(DType from, DType to, int result, int value) {
  MicroOp micro_op = micro_op_of(MicroOp::Kind::kCast, from, result, {value});
  micro_op.cast_to = to;
  return micro_op;
}

MicroOp pointwise_op(Pointwise op, DType dtype, int result, std::array<int, 3> operands,
                     MicroOp::Kind kind = MicroOp::Kind::kPointwise) {
  MicroOp micro_op = micro_op_of(kind, dtype, result, operands);
  micro_op.op = op;
  return micro_op;
}

void write_reduction(const Assignment& assignment, const Body& body,
                     std::vector<MicroOp>& micro_ops) {
  enum Register : uint8_t { kTotal, kTerm, kNumber };
  const BodyInput& input = body.inputs[0];
  const Reducer& reducer = *body.reducer;
  const DType wide = accumulator_of(input.dtype);
  const auto scale = [&](Pointwise op, int value) {
    micro_ops.push_back(constant_op(assignment.formula[op == Pointwise::kMul ? 0 : 1], kNumber));
    micro_ops.push_back(
        pointwise_op(op, wide, value, {value, kNumber},
                     is_complex(wide) ? MicroOp::Kind::kScale : MicroOp::Kind::kPointwise));
  };
  const auto load_term = [&](int value) {
    micro_ops.push_back(load_op(input, MicroOp::kCurrentSource, value));
    if (wide != input.dtype) micro_ops.push_back(cast_op(input.dtype, wide, value, value));
    if (reducer.multiplies) scale(Pointwise::kMul, value);
  };
  load_term(kTotal);
  const auto loop = static_cast<uint32_t>(micro_ops.size());
  micro_ops.push_back({.kind = MicroOp::Kind::kNextSource});
  load_term(kTerm);
  const ReduceOp op = accumulating_op(reducer.op, input.dtype);
  const MicroOp::Kind bitwise =
      op == ReduceOp::kBand ? MicroOp::Kind::kAnd
                            : (op == ReduceOp::kBor ? MicroOp::Kind::kOr : MicroOp::Kind::kXor);
  micro_ops.push_back(is_bitwise(op)
                          ? micro_op_of(bitwise, wide, kTotal, {kTotal, kTerm})
                          : pointwise_op(pointwise_of(op), wide, kTotal, {kTotal, kTerm}));
  micro_ops.push_back({.kind = MicroOp::Kind::kJump, .index = loop});
  micro_ops[loop].index = static_cast<uint32_t>(micro_ops.size());
  if (reducer.divides) scale(Pointwise::kDiv, kTotal);
  if (wide != body.output_dtype)
    micro_ops.push_back(cast_op(wide, body.output_dtype, kTotal, kTotal));
  micro_ops.push_back(store_op(body, 0, kTotal));
}

/// Computes each value just before its first use, the most demanding operand first.
class MicroOpWriter {
 public:
  /// Values that take no more than `most_redone` micro-ops are not kept between their uses. The
  /// formula's reductions are in the first registers, in order.
  MicroOpWriter(const Assignment& assignment, const Body& body, std::span<const int> wanted,
                int most_redone, std::vector<MicroOp>& micro_ops)
      : formula_(assignment.formula),
        body_(body),
        wanted_(wanted),
        micro_ops_(micro_ops),
        values_(formula_.size()) {
    for (size_t i = 0; i < formula_.size(); ++i) {
      Value& value = values_[i];
      if (formula_[i].kind == plan::Instruction::Kind::kReduce) {
        value = {.uses = 1, .place = take_register()};
        continue;
      }
      for (const int operand : formula_[i].operands()) {
        value.micro_ops = std::min(value.micro_ops + values_[operand].micro_ops, most_redone + 1);
        const int own = values_[operand].demand;
        value.demand = own == value.demand ? own + 1 : std::max(own, value.demand);
      }
      value.is_redone = value.micro_ops <= most_redone;
    }
    for (const int value : wanted) ++values_[value].uses;
    for (size_t i = formula_.size(); i-- > 0;) {
      if (values_[i].uses == 0 || values_[i].place) continue;
      for (const int operand : formula_[i].operands()) ++values_[operand].uses;
    }
  }

  /// The registers of the wanted values, or nothing if there are too few. So every load comes
  /// before the first store.
  std::optional<std::vector<int>> write() {
    std::vector<int> places;
    places.reserve(wanted_.size());
    for (const int value : wanted_) places.push_back(compute(value));
    return fits_ ? std::optional(places) : std::nullopt;
  }

 private:
  struct Value {
    int uses = 0;
    /// About how many registers it takes to compute.
    int demand = 0;
    int micro_ops = 1;
    bool is_redone = false;
    std::optional<int> place{};
  };

  int compute(int number) {  // NOLINT(misc-no-recursion): a graph's depth is limited
    if (values_[number].place) return *values_[number].place;
    const plan::Instruction& instruction = formula_[number];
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
    micro_ops_.push_back(micro_op_for(instruction, place, places));
    return place;
  }

  int take_register() {
    auto* const found = std::ranges::find(is_taken_, false);
    fits_ = fits_ && found != is_taken_.end();
    if (!fits_) return 0;
    *found = true;
    return static_cast<int>(found - is_taken_.begin());
  }

  MicroOp micro_op_for(const plan::Instruction& instruction, int place,
                       std::array<int, 3> operands) const {
    if (instruction.kind == plan::Instruction::Kind::kConstant)
      return constant_op(instruction, place);
    if (instruction.kind == plan::Instruction::Kind::kLoad) {
      return load_op(body_.inputs[instruction.args[0]], body_.results.size() + instruction.args[0],
                     place);
    }
    const DType dtype = formula_[instruction.operands().back()].dtype;
    return instruction.kind == plan::Instruction::Kind::kCast
               ? cast_op(dtype, instruction.dtype, place, operands[0])
               : pointwise_op(instruction.op, dtype, place, operands);
  }

  const plan::Formula& formula_;
  const Body& body_;
  std::span<const int> wanted_;
  std::vector<MicroOp>& micro_ops_;
  std::vector<Value> values_;
  std::array<bool, kNumRegisters> is_taken_{};
  bool fits_ = true;
};

/// Gives the values' registers.
std::vector<int> write_values(const Assignment& assignment, const Body& body,
                              std::span<const int> wanted, std::vector<MicroOp>& micro_ops) {
  const size_t before = micro_ops.size();
  for (const int most_redone : {0, 2, 8, 64}) {
    micro_ops.resize(before);
    if (auto places = MicroOpWriter(assignment, body, wanted, most_redone, micro_ops).write())
      return *places;
  }
  fail<DeviceError>(
      "an expression needs more than {} intermediate values at a time, which is this device's "
      "limit; fuse it in parts",
      kNumRegisters);
}

/// A loop over the terms for each stage, and then the outputs that are the same for all terms.
void write_stages(const Assignment& assignment, const Body& body, std::vector<MicroOp>& micro_ops) {
  const plan::Stages stages(assignment);
  const plan::Formula& formula = assignment.formula;
  const auto register_of = [&](int reduction) {
    return static_cast<int>(std::ranges::count(std::span(formula).first(reduction),
                                               plan::Instruction::Kind::kReduce,
                                               &plan::Instruction::kind));
  };
  const auto write_round = [&](std::span<const int> reductions, std::span<const int> outputs) {
    std::vector<int> wanted;
    for (const int reduction : reductions) wanted.push_back(formula[reduction].args[0]);
    for (const int output : outputs) wanted.push_back(assignment.results[output]);
    const std::vector<int> places = write_values(assignment, body, wanted, micro_ops);
    auto place = places.begin();
    for (const int reduction : reductions) {
      const int total = register_of(reduction);
      micro_ops.push_back(pointwise_op(formula[reduction].op, formula[reduction].dtype, total,
                                       {total, *place++}, MicroOp::Kind::kAccumulate));
    }
    for (const int output : outputs) micro_ops.push_back(store_op(body, output, *place++));
  };
  for (int stage = 0; stage < stages.count(); ++stage) {
    const std::vector<int>& reductions = stages.reductions[stage];
    for (const int reduction : reductions)
      micro_ops.push_back(constant_op(formula[formula[reduction].args[1]], register_of(reduction)));
    const auto loop = static_cast<uint32_t>(micro_ops.size());
    write_round(reductions,
                stage + 1 == stages.count() ? stages.varying_outputs : std::span<const int>());
    micro_ops.push_back({.kind = MicroOp::Kind::kNextTerms, .index = loop});
    for (const int reduction : reductions) {
      const int total = register_of(reduction);
      micro_ops.push_back(pointwise_op(formula[reduction].op, formula[reduction].dtype, total,
                                       {total, kNumRegisters - 1}, MicroOp::Kind::kCombine));
    }
  }
  write_round({}, stages.reduced_outputs);
}

}  // namespace

std::vector<MicroOp> write_micro_ops(const Assignment& assignment, const Body& body) {
  std::vector<MicroOp> micro_ops = {store_op(body, 0, 0)};
  if (body.team) {
    write_stages(assignment, body, micro_ops);
  } else if (body.reducer) {
    write_reduction(assignment, body, micro_ops);
  } else {
    const std::vector<int> places = write_values(assignment, body, body.results, micro_ops);
    for (size_t i = 0; i < places.size(); ++i) micro_ops.push_back(store_op(body, i, places[i]));
  }
  micro_ops.push_back({.kind = MicroOp::Kind::kEnd});
  return micro_ops;
}

}  // namespace restride::gpu
