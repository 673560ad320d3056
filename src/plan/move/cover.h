#pragma once

// Finds which shard to read each part of a tensor from, and any part that none holds.

#include <optional>
#include <span>
#include <vector>

#include "plan/sharding/region.h"

namespace restride::plan {

/// A tensor cut into disjoint boxes, each with one of the shards that hold it.
struct Cover {
  struct Cell {
    Box box;
    size_t shard = 0;
  };

  std::vector<Cell> cells;
  /// A box that no shard holds. The rest of the cover is then incomplete.
  std::optional<Box> gap;
  /// Two shards that share some elements but not all. Exact replicas do not count.
  std::optional<std::pair<size_t, size_t>> partial_overlap;
  /// The shards' edges cut the tensor into more than kMaxCells boxes, and the search stopped.
  bool too_fragmented = false;

  static constexpr size_t kMaxCells = size_t{1} << 18;
};

/// The shards lie within `shape`.
Cover find_cover(const Dims& shape, std::span<const Region* const> shards);

}  // namespace restride::plan
