#pragma once

// Cuts tensors into boxes, and finds those in shards.

#include <optional>
#include <vector>

#include "plan/sharding/region.h"
#include "restride/checkpoint/format.h"
#include "restride/core/layout.h"

namespace restride::checkpoint {

/// Cuts a box into boxes that are contiguous in its row-major order.
class Slabs {
 public:
  Slabs(const Box& box, int64_t max_elements);

  int64_t count() const { return product(grid_); }
  Box operator[](int64_t index) const;

 private:
  Box box_;
  Dims slab_;
  Dims grid_;
};

std::optional<Box> overlap(const Box& a, const Box& b);
/// The smallest box around a region that is not empty, or around two boxes.
Box bounds(const plan::Region& region);
Box bounds(const Box& a, const Box& b);
std::vector<Box> boxes_of(const plan::Region& region);

/// The elements with these row-major numbers, in order. Numbers 1 to 7 of a (3, 3) tensor are the
/// rest of row 0, row 1, and the start of row 2.
std::vector<Box> boxes_of(const Dims& shape, Interval numbers);

/// The part of a box that a shard holds, as a view of `local`, the layout of the shard's elements.
Layout local_view(Layout local, const plan::Region& shard, const Box& box);

/// For a part without `first`. Throws a ValueError that says what is wrong, but not with which
/// tensor.
plan::Region region_of(const Dims& shape, const TensorPart& part);

}  // namespace restride::checkpoint
