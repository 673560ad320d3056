#pragma once

// From a shape, a mesh's shape and placements to the region that each rank holds.

#include <cstdint>
#include <optional>
#include <string_view>

#include "plan/sharding/region.h"
#include "restride/core/dtype.h"
#include "restride/plan/placement.h"

namespace restride::plan {

/// The tensor dimension that a placement cuts, if any.
std::optional<int64_t> cut_dim(const Placement& placement);

/// Piece `index` of `parts` that a Shard or StridedShard leaves of `indices`.
IndexSet cut(const IndexSet& indices, const Placement& placement, int64_t parts, int64_t index);

/// `placements` with negative dimensions wrapped, once they are known to suit the mesh's shape, the
/// tensor's rank and its dtype.
Placements checked_placements(std::string_view op, Placements placements, const Dims& mesh_shape,
                              int ndim, DType dtype);

/// Who holds what of one tensor. Ranks number the mesh in row-major order.
class Sharding {
 public:
  /// Validates; `op` names the caller in errors.
  Sharding(std::string_view op, const Dims& shape, DType dtype, const Dims& mesh_shape,
           Placements placements);

  const Dims& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  const Dims& mesh_shape() const { return mesh_shape_; }
  const Placements& placements() const { return placements_; }
  int64_t num_ranks() const { return product(mesh_shape_); }

  Region region(int64_t rank) const;
  Dims local_shape(int64_t rank) const;

 private:
  void check_ragged_sizes(std::string_view op, int dim) const;

  Dims shape_;
  DType dtype_;
  Dims mesh_shape_;
  Placements placements_;
};

}  // namespace restride::plan
