#pragma once

// One thread, or one block of a GPU, does a whole reduction. Where they are few and long, that
// would leave the others idle, so partial results come first. Only shapes and strides decide, so
// the bits do not depend on the number of threads.

#include "plan/fusion/graph.h"
#include "plan/move/move.h"

namespace restride::plan {

/// The same values as a reduction of stored partial results, or null if `move`, which has that
/// reduction, is parallel enough.
NodePtr in_two_steps(const Node& reduction, Move move);

}  // namespace restride::plan
