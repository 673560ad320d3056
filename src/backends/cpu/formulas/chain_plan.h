#pragma once

// Finds runs of float32 arithmetic in a formula that one kernel can keep in registers.

#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/kernels/chain.h"
#include "plan/move/formula.h"

namespace restride::cpu {

struct ChainPlan {
  std::vector<Link> links;
  /// The formula's values that are the chain's arrays from 1 on.
  std::vector<int> inputs;
};

/// The chain that ends in `value`, if that is float32 arithmetic or its rounding to a half float.
/// It takes in the arithmetic that nothing else uses; `users` counts each value's.
std::optional<ChainPlan> plan_chain(const plan::Formula& formula, std::span<const int> users,
                                    const std::vector<bool>& is_one_per_row, int value);

}  // namespace restride::cpu
