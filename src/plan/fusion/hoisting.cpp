#include "plan/fusion/hoisting.h"

#include <bitset>

namespace restride::plan {
namespace {

using DimSet = std::bitset<kMaxDims>;

/// For each value, the dimensions along which it changes.
std::vector<DimSet> varying_dims(const Formula& formula, std::span<const Operand> sources) {
  std::vector<DimSet> varying;
  varying.reserve(formula.size());
  for (const Instruction& instruction : formula) {
    DimSet dims;
    if (instruction.kind == Instruction::Kind::kLoad) {
      const Dims& strides = sources[instruction.args[0]].strides_bytes;
      for (int d = 0; d < strides.size(); ++d) dims[d] = strides[d] != 0;
    }
    for (const int operand : instruction.operands()) dims |= varying[operand];
    varying.push_back(dims);
  }
  return varying;
}

/// Reading a widened copy would cost as much as widening.
bool saves_work(const Formula& formula, const Instruction& instruction) {
  if (instruction.kind != Instruction::Kind::kCast)
    return instruction.kind == Instruction::Kind::kPointwise;
  const Instruction& from = formula[instruction.args[0]];
  return itemsize(instruction.dtype) <= itemsize(from.dtype);
}

}  // namespace

std::vector<Hoisted> hoist(Formula& formula, const Dims& shape, std::span<const Operand> sources) {
  const std::vector<DimSet> varying = varying_dims(formula, sources);
  const int last = static_cast<int>(formula.size()) - 1;
  std::vector<Hoisted> hoisted;
  std::vector<bool> is_needed(formula.size());
  is_needed[last] = true;
  for (int i = last; i >= 0; --i) {
    if (!is_needed[i]) continue;
    Dims distinct = shape;
    for (int d = 0; d < shape.size(); ++d) distinct[d] = varying[i][d] ? shape[d] : 1;
    if (distinct != shape && saves_work(formula, formula[i])) {
      const int source = static_cast<int>(sources.size() + hoisted.size());
      hoisted.push_back({distinct, pruned(formula, i)});
      formula[i] = {.kind = Instruction::Kind::kLoad, .dtype = formula[i].dtype, .args = {source}};
    }
    for (const int operand : formula[i].operands()) is_needed[operand] = true;
  }
  if (!hoisted.empty()) formula = pruned(formula, last);
  return hoisted;
}

}  // namespace restride::plan
