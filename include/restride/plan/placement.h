#pragma once

// How a tensor lies along one axis of a mesh, with the meanings of PyTorch's DTensor.

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "restride/core/export.h"
#include "restride/core/reduce_op.h"

namespace restride {

// How a tensor lies along one axis of a mesh, with DTensor's meaning. Axes that cut the same
// dimension do so left to right, each cutting the piece that the one before left.

/// Every rank along the axis holds the same values.
struct Replicate {
  friend bool operator==(const Replicate&, const Replicate&) = default;
};

/// Cuts `dim` into pieces of ceil(n / k), the last ones short or empty: 5 over 4 is 2, 2, 1, 0.
/// `sizes`, one per rank along the axis, gives a ragged split instead.
struct Shard {
  int64_t dim = 0;
  std::vector<int64_t> sizes{};

  friend bool operator==(const Shard&, const Shard&) = default;
};

/// Cuts `dim` into `split_factor` pieces and shards each; a rank joins its part of every piece.
struct StridedShard {
  int64_t dim = 0;
  int64_t split_factor = 1;

  friend bool operator==(const StridedShard&, const StridedShard&) = default;
};

/// The tensor is the reduction of what the ranks along the axis hold.
struct Partial {
  ReduceOp op = ReduceOp::kSum;

  friend bool operator==(const Partial&, const Partial&) = default;
};

using Placement = std::variant<Replicate, Shard, StridedShard, Partial>;
using Placements = std::vector<Placement>;

RESTRIDE_API std::string to_string(const Placement& placement);
RESTRIDE_API std::string to_string(const Placements& placements);

}  // namespace restride
