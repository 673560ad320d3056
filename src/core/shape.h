#pragma once

// The checks that a shape passes where it enters the library.

#include <cstdint>
#include <optional>
#include <string_view>

#include "restride/core/dtype.h"
#include "restride/core/layout.h"

namespace restride {

/// The element count, unless a size is negative or the non-zero ones multiply to 2^58 or more.
std::optional<int64_t> try_numel(const Dims& shape);
/// The same, throwing ValueError.
int64_t checked_numel(std::string_view op, const Dims& shape);

void check_copy_shapes(const Dims& dst, const Dims& src);
void check_out_shape(std::string_view op, const Dims& out, const Dims& result);

/// `shape` with its one -1, if any, replaced so that it holds `numel` elements.
Dims infer_shape(const Dims& shape, int64_t numel);

/// Of the parts of complex elements, along a new last dimension. Refuses any other dtype.
Layout layout_as_real(const Layout& layout, DType dtype);

}  // namespace restride
