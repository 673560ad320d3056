#pragma once

// The types of tensors' elements.

#include <cstdint>
#include <string_view>

#include "restride/core/export.h"

namespace restride {

enum class DType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kFloat8E8M0FNU,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

/// Bytes in one element.
RESTRIDE_API int64_t itemsize(DType dtype);

/// The name that PyTorch and NumPy use, such as "bfloat16".
RESTRIDE_API std::string_view to_string(DType dtype);

/// Takes those names and short forms ("bf16", "f32", "fp16"), in any case.
RESTRIDE_API DType parse_dtype(std::string_view name);

}  // namespace restride
