#pragma once

// The contiguous inner extent: how many of a tensor's last elements, in row-major order, are known
// from shapes alone to be consecutive in every input too. These carry it through one op, in either
// direction, by nvFuser's rules. It is a lower bound; vector_width.h does better from addresses.

#include <cstdint>

#include "restride/core/layout.h"

namespace restride::plan {

int64_t inner_extent(const Layout& layout);

/// Merging keeps it, and splitting keeps what divides: 6 in (12,) is 2 in (3, 4).
int64_t inner_extent_after_reshape(int64_t extent, const Dims& new_shape);

/// Adding (positive) or cropping (negative) amounts on each side of `dim`. Padding 16 by (4, 2)
/// leaves 2. It is capped by the new size, and so 0 if that is.
int64_t inner_extent_after_resize(int64_t extent, const Dims& shape, int dim, int64_t before,
                                  int64_t after);

/// A broadcast, a step or a permutation at `dim` leaves only the dimensions after it.
int64_t inner_extent_after_break(int64_t extent, const Dims& shape, int dim);

}  // namespace restride::plan
