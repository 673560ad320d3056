#pragma once

// From a dtype and bytes to C++ types and values.

#include <cstddef>
#include <cstring>

#include "core/number_cast.h"
#include "restride/core/dtype.h"

namespace restride {

/// Tensors may start at any address, so elements are never read through typed pointers.
template <class T>
[[gnu::always_inline]] inline T load_unaligned(const std::byte* address) {
  T value{};
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
[[gnu::always_inline]] inline void store_unaligned(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

/// Calls `visitor` with the codec of a minifloat dtype.
template <class Visitor>
auto visit_minifloat(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::kFloat8E4M3FN:
      return visitor(Float8E4M3FN());
    case DType::kFloat8E4M3FNUZ:
      return visitor(Float8E4M3FNUZ());
    case DType::kFloat8E5M2:
      return visitor(Float8E5M2());
    case DType::kFloat8E5M2FNUZ:
      return visitor(Float8E5M2FNUZ());
    case DType::kFloat8E8M0FNU:
      return visitor(Float8E8M0());
    case DType::kFloat16:
      return visitor(Float16());
    default:
      return visitor(BFloat16());
  }
}

/// Calls `visitor` with a zero of the C++ type of an integer dtype, float32 or float64.
template <class Visitor>
auto visit_native(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::kInt8:
      return visitor(int8_t{});
    case DType::kInt16:
      return visitor(int16_t{});
    case DType::kInt32:
      return visitor(int32_t{});
    case DType::kInt64:
      return visitor(int64_t{});
    case DType::kUInt8:
      return visitor(uint8_t{});
    case DType::kUInt16:
      return visitor(uint16_t{});
    case DType::kUInt32:
      return visitor(uint32_t{});
    case DType::kUInt64:
      return visitor(uint64_t{});
    case DType::kFloat32:
      return visitor(float{});
    default:
      return visitor(double{});
  }
}

}  // namespace restride
