#pragma once

// The table of dtypes. docs/extending.md shows how to add one.

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "restride/core/dtype.h"
#include "restride/core/reduce_op.h"

// A row is the enumerator; its NumberKind; its C++ type, or that of a complex number's parts, or a
// minifloat's codec in number_cast.h; its name; and then the fields of DTypeTraits, by name.
// clang-format off
#define RESTRIDE_DTYPES(ROW)                                                                        \
  ROW(kBool, kBool, uint8_t, "bool", .itemsize = 1, .dlpack_code = 6, .safetensors = "BOOL")        \
  ROW(kInt8, kSigned, int8_t, "int8", .itemsize = 1, .dlpack_code = 0, .safetensors = "I8")         \
  ROW(kInt16, kSigned, int16_t, "int16", .itemsize = 2, .dlpack_code = 0, .safetensors = "I16")     \
  ROW(kInt32, kSigned, int32_t, "int32", .itemsize = 4, .dlpack_code = 0, .safetensors = "I32")     \
  ROW(kInt64, kSigned, int64_t, "int64", .itemsize = 8, .dlpack_code = 0, .safetensors = "I64")     \
  ROW(kUInt8, kUnsigned, uint8_t, "uint8", .itemsize = 1, .dlpack_code = 1, .safetensors = "U8")    \
  ROW(kUInt16, kUnsigned, uint16_t, "uint16", .itemsize = 2, .dlpack_code = 1, .safetensors = "U16") \
  ROW(kUInt32, kUnsigned, uint32_t, "uint32", .itemsize = 4, .dlpack_code = 1, .safetensors = "U32") \
  ROW(kUInt64, kUnsigned, uint64_t, "uint64", .itemsize = 8, .dlpack_code = 1, .safetensors = "U64") \
  ROW(kFloat8E4M3FN, kMinifloat, Float8E4M3FN, "float8_e4m3fn",                                     \
      .itemsize = 1, .dlpack_code = 10, .safetensors = "F8_E4M3")                                   \
  ROW(kFloat8E4M3FNUZ, kMinifloat, Float8E4M3FNUZ, "float8_e4m3fnuz",                               \
      .itemsize = 1, .dlpack_code = 11, .safetensors = "F8_E4M3FNUZ")                               \
  ROW(kFloat8E5M2, kMinifloat, Float8E5M2, "float8_e5m2",                                           \
      .itemsize = 1, .dlpack_code = 12, .safetensors = "F8_E5M2")                                   \
  ROW(kFloat8E5M2FNUZ, kMinifloat, Float8E5M2FNUZ, "float8_e5m2fnuz",                               \
      .itemsize = 1, .dlpack_code = 13, .safetensors = "F8_E5M2FNUZ")                               \
  ROW(kFloat8E8M0FNU, kMinifloat, Float8E8M0, "float8_e8m0fnu",                                     \
      .itemsize = 1, .dlpack_code = 14, .safetensors = "F8_E8M0")                                   \
  ROW(kFloat16, kMinifloat, Float16, "float16",                                                     \
      .itemsize = 2, .dlpack_code = 2, .safetensors = "F16", .aliases = {"fp16", "half"})           \
  ROW(kBFloat16, kMinifloat, BFloat16, "bfloat16",                                                  \
      .itemsize = 2, .dlpack_code = 4, .safetensors = "BF16")                                       \
  ROW(kFloat32, kFloat, float, "float32",                                                           \
      .itemsize = 4, .dlpack_code = 2, .safetensors = "F32", .aliases = {"fp32"})                   \
  ROW(kFloat64, kFloat, double, "float64",                                                          \
      .itemsize = 8, .dlpack_code = 2, .safetensors = "F64", .aliases = {"fp64", "double"})         \
  ROW(kComplex64, kComplex, float, "complex64",                                                     \
      .itemsize = 8, .dlpack_code = 5, .safetensors = "C64", .part = DType::kFloat32)               \
  ROW(kComplex128, kComplex, double, "complex128",                                                  \
      .itemsize = 16, .dlpack_code = 5, .aliases = {"c128"}, .part = DType::kFloat64)
// clang-format on

namespace restride {

/// A minifloat is a float narrower than float32. It is computed in float32.
enum class NumberKind : uint8_t { kBool, kSigned, kUnsigned, kMinifloat, kFloat, kComplex };

struct DTypeTraits {
  DType dtype;
  NumberKind kind;
  /// The row's C++ type as text, for generated kernels.
  std::string_view element_type;
  /// NumPy's and PyTorch's.
  std::string_view name;
  int64_t itemsize;
  uint8_t dlpack_code;
  /// Its name in safetensors files, which `parse_dtype` takes too. Empty if they lack it.
  std::string_view safetensors{};
  std::array<std::string_view, 2> aliases{};
  /// Of a complex number's parts.
  DType part = dtype;
};

#define RESTRIDE_ROW(enumerator, number_kind, type, text, ...) \
  DTypeTraits{.dtype = DType::enumerator,                      \
              .kind = NumberKind::number_kind,                 \
              .element_type = #type,                           \
              .name = (text),                                  \
              __VA_ARGS__},
inline constexpr std::array kDTypes = {RESTRIDE_DTYPES(RESTRIDE_ROW)};
#undef RESTRIDE_ROW

inline constexpr int kNumDTypes = kDTypes.size();

constexpr const DTypeTraits& traits_of(DType t) { return kDTypes[static_cast<size_t>(t)]; }

static_assert(std::ranges::all_of(kDTypes,
                                  [](const auto& row) { return &traits_of(row.dtype) == &row; }),
              "the rows must be in the order of the enum");

constexpr bool is_signed_integer(DType t) { return traits_of(t).kind == NumberKind::kSigned; }
constexpr bool is_unsigned_integer(DType t) { return traits_of(t).kind == NumberKind::kUnsigned; }
constexpr bool is_integer(DType t) { return is_signed_integer(t) || is_unsigned_integer(t); }
constexpr bool is_minifloat(DType t) { return traits_of(t).kind == NumberKind::kMinifloat; }
constexpr bool is_float8(DType t) { return is_minifloat(t) && traits_of(t).itemsize == 1; }
constexpr bool is_floating(DType t) {
  return is_minifloat(t) || traits_of(t).kind == NumberKind::kFloat;
}
constexpr bool is_complex(DType t) { return traits_of(t).kind == NumberKind::kComplex; }
constexpr DType computed_in(DType t) { return is_minifloat(t) ? DType::kFloat32 : t; }

/// The dtype of a complex number's parts; any other dtype unchanged.
constexpr DType real_dtype(DType t) { return traits_of(t).part; }

constexpr bool is_bitwise(ReduceOp op) {
  return op == ReduceOp::kBand || op == ReduceOp::kBor || op == ReduceOp::kBxor;
}

/// By any name that `parse_dtype` takes.
std::optional<DType> find_dtype(std::string_view name);

/// The one place that decides which reductions a dtype has. Throws for the others.
void check_reduction(std::string_view op, Reduction reduction, DType dtype);

}  // namespace restride
