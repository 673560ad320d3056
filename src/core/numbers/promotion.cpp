#include "core/numbers/promotion.h"

#include <array>
#include <optional>
#include <tuple>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/pointwise_traits.h"

namespace restride {
namespace {

int kind_of(DType dtype) {
  if (dtype == DType::kBool) return 0;
  if (is_integer(dtype)) return 1;
  return is_floating(dtype) ? 2 : 3;
}

/// By kind, then unsigned after signed, and then by size.
bool comes_before(DType a, DType b) {
  const auto key = [](DType t) {
    return std::tuple(kind_of(t), is_unsigned_integer(t), itemsize(t));
  };
  return key(a) < key(b);
}

std::string ops_on_complex() {
  std::string names;
  for (int i = 0; i < kNumPointwise; ++i) {
    const PointwiseTraits traits = traits_of(static_cast<Pointwise>(i));
    if (traits.takes_complex) names.append(names.empty() ? "" : ", ").append(traits.name);
  }
  return names;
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

std::string_view to_string(Pointwise op) { return traits_of(op).name; }

DType promote_types(std::string_view op, DType a, DType b) {
  if (a == b) return a;
  const auto [low, high] = std::minmax(a, b, comes_before);
  const auto is_wide_unsigned = [](DType t) { return is_unsigned_integer(t) && itemsize(t) > 1; };
  RESTRIDE_CHECK(!is_float8(a) && !is_float8(b) && !is_wide_unsigned(high) &&
                     !(is_wide_unsigned(low) && is_complex(high)),
                 "{}: {} and {} have no common dtype; cast one of them first", op, to_string(a),
                 to_string(b));
  if (is_signed_integer(low) && high == DType::kUInt8) {
    return std::max(low, DType::kInt16, comes_before);
  }
  if (is_minifloat(low) && is_minifloat(high)) return DType::kFloat32;
  if (low == DType::kFloat64 && is_complex(high)) return DType::kComplex128;
  return high;
}

PointwiseTypes infer_types(Pointwise op, std::span<const Promotable> operands) {
  const PointwiseTraits traits = traits_of(op);
  const std::string_view name = traits.name;
  RESTRIDE_CHECK(std::ssize(operands) == arity(op), "{}: got {} operands; it takes {}", name,
                 operands.size(), arity(op));
  if (op == Pointwise::kWhere) {
    RESTRIDE_CHECK(operands[0].dtype == DType::kBool, "where: the condition is {}; it must be bool",
                   to_string(operands[0].dtype));
    operands = operands.subspan(1);
  }
  DType common = common_dtype(name, operands);
  if (traits.needs_floats && kind_of(common) < 2) common = DType::kFloat32;
  for (const Promotable operand : operands) {
    RESTRIDE_CHECK(operand.dtype != DType::kBool || !traits.refuses_bool,
                   "{}: an operand is bool; use a comparison, or cast it first", name);
  }
  RESTRIDE_CHECK(!traits.needs_integers || kind_of(common) < 2,
                 "{}: the dtype is {}; it must be an integer or bool", name, to_string(common));
  RESTRIDE_CHECK(traits.takes_complex || !is_complex(common),
                 "{}: the dtype is {}; complex tensors have {}", name, to_string(common),
                 ops_on_complex());
  if (traits.compares) return {common, DType::kBool};
  if (op == Pointwise::kComplexOf) return {common, outrank(common, DType::kComplex64)};
  return {common, op == Pointwise::kAbs || op == Pointwise::kImag ? real_dtype(common) : common};
}

bool can_store(DType from, DType to) { return kind_of(from) <= kind_of(to); }

}  // namespace restride
