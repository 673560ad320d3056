#pragma once

// The scalar executor that every backend is compared with. It takes moves as written, one element
// at a time, and shares no arithmetic with the library: small floats come from tables of their
// values. Of formulas it has the ops that round exactly, on real numbers.

#include <cstddef>
#include <span>

#include "layers.h"
#include "plan/move/move.h"

namespace restride::test {

void run_reference(std::span<const Move> moves, std::span<std::byte* const> addresses);

/// Equal bits, or NaN in the same parts.
bool same_value(DType dtype, const std::byte* a, const std::byte* b);

}  // namespace restride::test
