#include "restride/core/dtype.h"

#include <array>

#include "core/check.h"
#include "core/dtype_traits.h"
#include "core/text.h"

namespace restride {
namespace {

struct DTypeInfo {
  std::string_view name;
  int64_t itemsize;
  std::array<std::string_view, 3> aliases;
};

constexpr std::array<DTypeInfo, kNumDTypes> kInfo = {{
    {"bool", 1, {}},
    {"int8", 1, {"i8"}},
    {"int16", 2, {"i16"}},
    {"int32", 4, {"i32"}},
    {"int64", 8, {"i64"}},
    {"uint8", 1, {"u8"}},
    {"uint16", 2, {"u16"}},
    {"uint32", 4, {"u32"}},
    {"uint64", 8, {"u64"}},
    {"float8_e4m3fn", 1, {"f8_e4m3"}},
    {"float8_e4m3fnuz", 1, {"f8_e4m3fnuz"}},
    {"float8_e5m2", 1, {"f8_e5m2"}},
    {"float8_e5m2fnuz", 1, {"f8_e5m2fnuz"}},
    {"float8_e8m0fnu", 1, {"f8_e8m0"}},
    {"float16", 2, {"f16", "fp16", "half"}},
    {"bfloat16", 2, {"bf16"}},
    {"float32", 4, {"f32", "fp32"}},
    {"float64", 8, {"f64", "fp64", "double"}},
    {"complex64", 8, {"c64"}},
    {"complex128", 16, {"c128"}},
}};

DType promote_integers(DType a, DType b) {
  if (a != DType::kUInt8 && b != DType::kUInt8) return std::max(a, b);
  return std::max(a == DType::kUInt8 ? b : a, DType::kInt16);
}

}  // namespace

int64_t itemsize(DType dtype) { return kInfo[static_cast<size_t>(dtype)].itemsize; }

std::string_view to_string(DType dtype) { return kInfo[static_cast<size_t>(dtype)].name; }

DType parse_dtype(std::string_view name) {
  const std::string wanted = to_lower(trim(name));
  for (size_t i = 0; i < kInfo.size() && !wanted.empty(); ++i) {
    if (kInfo[i].name == wanted) return static_cast<DType>(i);
    for (const std::string_view alias : kInfo[i].aliases) {
      if (alias == wanted) return static_cast<DType>(i);
    }
  }
  std::string known;
  for (const DTypeInfo& info : kInfo) known.append(known.empty() ? "" : ", ").append(info.name);
  fail("dtype {} is not one of {}", quote(name), known);
}

DType promote_types(std::string_view op, DType a, DType b) {
  if (a == b) return a;
  const DType low = std::min(a, b);
  const DType high = std::max(a, b);
  const auto is_wide_unsigned = [](DType t) {
    return is_unsigned_integer(t) && t != DType::kUInt8;
  };
  RESTRIDE_CHECK(!is_float8(a) && !is_float8(b) && !is_wide_unsigned(high) &&
                     !(is_wide_unsigned(low) && is_complex(high)),
                 "{}: {} and {} have no common dtype; cast one of them first", op, to_string(a),
                 to_string(b));
  if (low == DType::kBool) return high;
  if (is_integer(high)) return promote_integers(a, b);
  if (low == DType::kFloat16 && high == DType::kBFloat16) return DType::kFloat32;
  if (low == DType::kFloat64 && high == DType::kComplex64) return DType::kComplex128;
  return high;
}

}  // namespace restride
