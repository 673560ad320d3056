#include <array>
#include <optional>

#include "core/check.h"
#include "core/dtype_traits.h"
#include "core/pointwise_traits.h"

namespace restride {
namespace {

constexpr std::array<std::string_view, kNumPointwise> kNames = {
    "neg",  "abs",     "exp", "log", "sqrt", "rsqrt", "sin",     "cos",
    "tanh", "sigmoid", "add", "sub", "mul",  "div",   "minimum", "maximum",
    "eq",   "ne",      "lt",  "le",  "gt",   "ge",    "where"};

int kind_of(DType dtype) {
  if (dtype == DType::kBool) return 0;
  if (is_integer(dtype)) return 1;
  return is_floating(dtype) ? 2 : 3;
}

DType outrank(DType higher, DType lower) {
  if (kind_of(lower) <= kind_of(higher)) return higher;
  if (!is_floating(higher)) return lower;
  return higher == DType::kFloat64 ? DType::kComplex128 : DType::kComplex64;
}

DType common_dtype(std::string_view op, std::span<const Promotable> operands) {
  std::array<std::optional<DType>, 3> by_rank;
  for (const auto [dtype, rank] : operands) {
    std::optional<DType>& slot = by_rank[static_cast<size_t>(rank)];
    slot = promote_types(op, slot.value_or(dtype), dtype);
  }
  std::optional<DType> common;
  for (const std::optional<DType> dtype : by_rank) {
    if (dtype) common = common ? outrank(*dtype, *common) : *dtype;
  }
  return *common;
}

}  // namespace

std::string_view to_string(Pointwise op) { return kNames.at(static_cast<size_t>(op)); }

PointwiseTypes infer_types(Pointwise op, std::span<const Promotable> operands) {
  const std::string_view name = to_string(op);
  RESTRIDE_CHECK(std::ssize(operands) == arity(op), "{}: got {} operands; it takes {}", name,
                 operands.size(), arity(op));
  if (op == Pointwise::kWhere) {
    RESTRIDE_CHECK(operands[0].dtype == DType::kBool, "where: the condition is {}; it must be bool",
                   to_string(operands[0].dtype));
    operands = operands.subspan(1);
  }
  DType common = common_dtype(name, operands);
  if (needs_floats(op) && kind_of(common) < 2) common = DType::kFloat32;
  for (const Promotable operand : operands) {
    RESTRIDE_CHECK(
        operand.dtype != DType::kBool || (op != Pointwise::kSub && op != Pointwise::kNeg),
        "{}: an operand is bool; use a comparison, or cast it first", name);
  }
  const bool suits_complex =
      op <= Pointwise::kAbs || (op >= Pointwise::kAdd && op <= Pointwise::kDiv) ||
      op == Pointwise::kEq || op == Pointwise::kNe || op == Pointwise::kWhere;
  RESTRIDE_CHECK(
      suits_complex || !is_complex(common),
      "{}: the dtype is {}; complex tensors have add, sub, mul, div, neg, abs, eq, ne and where",
      name, to_string(common));
  if (is_comparison(op)) return {common, DType::kBool};
  return {common, op == Pointwise::kAbs ? real_dtype(common) : common};
}

bool can_store(DType from, DType to) { return kind_of(from) <= kind_of(to); }

}  // namespace restride
