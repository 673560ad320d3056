#include "backends/gpu/assignment.h"

#include <algorithm>
#include <bit>
#include <map>

#include "backends/gpu/kernels/table.h"
#include "core/numbers/dtype_traits.h"

namespace restride::gpu {
namespace {

using Kind = plan::Instruction::Kind;

/// More would not fit in a thread's registers.
constexpr size_t kMostJoinedOutputs = 4;

plan::Instruction constant(DType dtype, const ElementBytes& value) {
  return {.kind = Kind::kConstant, .dtype = dtype, .value = value};
}

}  // namespace

DType accumulator_of(DType dtype) {
  return dtype == DType::kBool ? DType::kUInt8 : computed_in(dtype);
}

ReduceOp accumulating_op(ReduceOp op, DType dtype) {
  using enum ReduceOp;
  if (dtype != DType::kBool || op == kBxor) return op;
  return op == kSum || op == kMax || op == kBor ? kBor : kBand;
}

Pointwise pointwise_of(ReduceOp op) {
  if (op == ReduceOp::kMin) return Pointwise::kMinimum;
  if (op == ReduceOp::kMax) return Pointwise::kMaximum;
  return op == ReduceOp::kSum ? Pointwise::kAdd : Pointwise::kMul;
}

DType plain_dtype(int64_t size_bytes) {
  constexpr std::array kBySize = {DType::kUInt8, DType::kUInt16, DType::kUInt32, DType::kUInt64,
                                  DType::kComplex128};
  return kBySize.at(std::countr_zero(static_cast<uint64_t>(size_bytes)));
}

Assignment Assignment::of(const plan::Move& move) {
  Assignment result{{.shape = move.shape, .outputs = {move.dst}, .inputs = move.sources}};
  const plan::Expr& expr = move.expr;
  if (expr.kind == plan::Expr::Kind::kFill || move.is_plain_copy()) {
    const DType dtype = result.outputs[0].dtype = plain_dtype(result.output_bytes());
    for (plan::Operand& input : result.inputs) input.dtype = dtype;
    result.formula = {move.sources.empty()
                          ? constant(dtype, expr.value)
                          : plan::Instruction{.kind = Kind::kLoad, .dtype = dtype}};
  } else if (expr.kind == plan::Expr::Kind::kReduce) {
    const DType real = real_dtype(computed_in(move.sources[0].dtype));
    result.formula = {constant(real, encode_element(real, expr.factor)),
                      constant(real, encode_element(real, expr.divisor))};
    result.reducer = {expr.op, expr.factor != 1, expr.divisor != 1};
  } else {
    return {LoopNest::of(move)};
  }
  result.results = {static_cast<int>(result.formula.size()) - 1};
  return result;
}

std::vector<ElementBytes> Assignment::constants() const {
  std::vector<ElementBytes> values;
  for (const plan::Instruction& instruction : formula) {
    if (instruction.kind == Kind::kConstant) values.push_back(instruction.value);
  }
  return values;
}

Assignment Assignment::sliced(int d, Interval range) const {
  Assignment piece = *this;
  piece.slice(d, range);
  return piece;
}

bool Assignment::is_repeated(const plan::Operand& input) const {
  return plan::distinct_bytes(shape, input) / itemsize(input.dtype) <= product(shape) / 8;
}

int64_t alignment_of(int64_t bits) {
  return int64_t{1} << std::countr_zero(static_cast<uint64_t>(bits | kSectorBytes));
}

int64_t row_alignment(const plan::Operand& operand, Residues residues) {
  int64_t bits = residues[operand.buffer] + operand.offset_bytes;
  for (int d = 0; d + 1 < operand.strides_bytes.size(); ++d) bits |= operand.strides_bytes[d];
  return alignment_of(bits);
}

bool has_aligned_elements(const plan::Operand& operand, Residues residues) {
  return row_alignment(operand, residues) >= itemsize(operand.dtype);
}

std::vector<Assignment> join_readers(std::vector<Assignment> assignments, Residues residues) {
  std::vector<Assignment> joined;
  std::map<std::vector<int64_t>, size_t> reader_of;
  for (Assignment& assignment : assignments) {
    size_t place = joined.size();
    std::vector<std::vector<int64_t>> keys;
    const plan::Operand& output = assignment.outputs[0];
    for (const plan::Operand& input : assignment.inputs) {
      if (assignment.is_plain() || assignment.reducer || assignment.is_repeated(input)) continue;
      std::vector<int64_t>& key =
          keys.emplace_back(plan::value_key({assignment.shape, output, {input}, {}}));
      key.push_back((residues[output.buffer] + output.offset_bytes) & (kVectorBytes - 1));
      const auto found = reader_of.find(key);
      if (found != reader_of.end()) place = std::min(place, found->second);
    }
    if (place < joined.size()) {
      Assignment both = joined[place];
      both.absorb(assignment);
      if (both.outputs.size() <= kMostJoinedOutputs && both.inputs.size() <= kMostInputsAtOnce) {
        joined[place] = std::move(both);
        continue;
      }
    }
    for (std::vector<int64_t>& key : keys) reader_of[std::move(key)] = joined.size();
    joined.push_back(std::move(assignment));
  }
  return joined;
}

}  // namespace restride::gpu
