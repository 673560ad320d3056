#pragma once

// Chooses the shape of a sweep's tiles, so that both sides use whole cache lines.

#include "backends/cpu/options.h"
#include "plan/move/sweep.h"

namespace restride::cpu {

/// The source that steers a sweep's tiles and their order, or its target if it only fills.
const plan::Operand& leading_operand(const plan::Sweep& sweep);

/// Dimensions from the smallest stride to the largest. Broadcast ones come last.
Dims memory_order(const Dims& strides);

/// The dimensions in the order to step through tiles: the leading operand's, but first those along
/// which a large source is broadcast, so that it is read from memory only once.
Dims visiting_order(const plan::Sweep& sweep);

/// A box with long runs both in the source and in the destination, small enough to stay in cache.
/// At most two dimensions are neither whole nor 1, but for those where a formula's values repeat.
Dims choose_tile(const plan::Sweep& sweep, const Options& options);

/// The strides, in elements, of a tile in scratch memory, in the destination's order. If
/// `transposed`, runs are padded or broken so that stores to many at once do not fight over a few
/// cache sets.
Dims scratch_strides(const Dims& tile, const plan::Operand& target, bool transposed);

}  // namespace restride::cpu
