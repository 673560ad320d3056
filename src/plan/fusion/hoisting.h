#pragma once

// A value made only from broadcast sources need not be computed for every element: RoPE's cosines
// are the same for all heads.

#include <span>
#include <vector>

#include "plan/move/move.h"

namespace restride::plan {

struct Hoisted {
  /// 1 along the dimensions where the value repeats.
  Dims shape;
  /// Of the same sources.
  Formula formula;
};

/// Takes out of `formula` its largest parts that repeat over `shape`. In their places it then loads
/// further sources, numbered on from the last.
std::vector<Hoisted> hoist(Formula& formula, const Dims& shape, std::span<const Operand> sources);

}  // namespace restride::plan
