#pragma once

// The plans of collectives among n ranks. Buffers 0 to n - 1 are the outputs, and the inputs
// follow. Arguments have been validated, and the outputs have their shapes.

#include <span>

#include "plan/tensor_moves.h"

namespace restride {

struct RankTensors {
  std::span<const TensorSpec> outputs;
  std::span<const TensorSpec> inputs;
};

/// Each output is a copy of the input of the same number.
Plan plan_copy_each(RankTensors ranks);

/// The outputs are consecutive pieces of the reduction along `split_dim`; without one, all of it.
Plan plan_reduce_among(RankTensors ranks, std::optional<int> split_dim, const Expr& expr);

/// Each output joins, along `concat_dim`, its piece of every input along `split_dim`; without one,
/// the whole inputs.
Plan plan_exchange(RankTensors ranks, std::optional<int> split_dim, int concat_dim);

}  // namespace restride
