#pragma once

// Single numbers to and from the bytes of a dtype.

#include <array>
#include <cstddef>
#include <string_view>

#include "restride/core/dtype.h"
#include "restride/core/scalar.h"

namespace restride {

/// One element's bytes, then zeros.
using ElementBytes = std::array<std::byte, 16>;

Scalar decode_element(DType dtype, const std::byte* address);

/// Casts as `copy` does.
ElementBytes encode_element(DType dtype, const Scalar& scalar);

/// As encode_element, but refuses a value outside the dtype's range.
ElementBytes encode_fill_value(std::string_view op, DType dtype, const Scalar& scalar);

}  // namespace restride
