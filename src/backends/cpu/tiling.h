#pragma once

#include <vector>

#include "backends/cpu/options.h"
#include "plan/sweep.h"

namespace restride::cpu {

/// The source that steers a sweep's tiles and their order, or its target if it only fills.
const Operand& leading_operand(const Sweep& sweep);

/// Dimensions from the smallest stride to the largest. Broadcast ones come last.
Dims memory_order(const Dims& strides);

/// A box with long runs both in the source and in the destination, small enough to stay in cache.
/// At most two dimensions are neither whole nor 1.
Dims choose_tile(const Sweep& sweep, const Options& options);

/// The strides, in elements, of a tile in scratch memory: the destination's order, with padding
/// between runs so that a transpose's stores do not fight over a few cache sets.
Dims scratch_strides(const Dims& tile, const Operand& target, bool pad);

/// An offset in every cache line that a box touches, whatever its alignment, in rising order.
std::vector<int64_t> cache_lines(const Dims& shape, const Dims& strides_bytes,
                                 int64_t element_bytes);

}  // namespace restride::cpu
