#pragma once

// How to refuse bad input: `RESTRIDE_CHECK` and `fail`, with formatted messages.

#include <fmt/core.h>

#include <cstdint>
#include <string_view>

#include "restride/core/error.h"

namespace restride {

template <class Exception = ValueError, class... Args>
[[noreturn, gnu::cold]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Exception(fmt::format(format, std::forward<Args>(args)...));
}

/// Throws ValueError. A macro, so that the message's arguments cost nothing until it fails.
#define RESTRIDE_CHECK(condition, ...) \
  (__builtin_expect(static_cast<bool>(condition), 1) ? void() : ::restride::fail(__VA_ARGS__))

/// In a catch block: throws the same again, and makes a device's or allocator's error name `op`.
[[noreturn]] void rethrow_naming(std::string_view op);

/// `dim` in [0, ndim), counting negative values from the end.
inline int wrap_dim(std::string_view op, int64_t dim, int ndim) {
  if (dim < -ndim || dim >= ndim) {
    fail<IndexError>("{}: dimension {} is outside [{}, {})", op, dim, -ndim, ndim);
  }
  return static_cast<int>(dim < 0 ? dim + ndim : dim);
}

}  // namespace restride
