#pragma once

// From a dtype and bytes to C++ types and values.

#include <cstddef>
#include <cstring>

#include "core/numbers/dtype_traits.h"
#include "core/numbers/number_cast.h"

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

// A switch over every row, so the compiler names an enumerator that has none.
// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-branch-clone)
#define RESTRIDE_VISIT(enumerator, kind, type, ...)                     \
  case DType::enumerator:                                               \
    if constexpr (kIsWanted(DType::enumerator)) return visitor(type{}); \
    break;

/// Calls `visitor` with the codec of a minifloat dtype.
template <class Visitor>
auto visit_minifloat(DType dtype, const Visitor& visitor) {
  constexpr auto kIsWanted = is_minifloat;
  switch (dtype) { RESTRIDE_DTYPES(RESTRIDE_VISIT) }
  return visitor(BFloat16());
}

/// Calls `visitor` with a zero of the C++ type of an integer dtype, float32 or float64.
template <class Visitor>
auto visit_native(DType dtype, const Visitor& visitor) {
  constexpr auto kIsWanted = [](DType t) {
    return is_integer(t) || traits_of(t).kind == NumberKind::kFloat;
  };
  switch (dtype) { RESTRIDE_DTYPES(RESTRIDE_VISIT) }
  return visitor(double{});
}

#undef RESTRIDE_VISIT
// NOLINTEND(bugprone-macro-parentheses, bugprone-branch-clone)

}  // namespace restride
