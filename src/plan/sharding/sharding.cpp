#include "plan/sharding/sharding.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/shape.h"

namespace restride::plan {
namespace {

constexpr int64_t kMaxSplitFactor = int64_t{1} << 20;

bool is_linear(ReduceOp op) { return op == ReduceOp::kSum || op == ReduceOp::kAvg; }

void check_shard(std::string_view op, const Shard& shard, int64_t ranks) {
  if (shard.sizes.empty()) return;
  RESTRIDE_CHECK(std::ssize(shard.sizes) == ranks,
                 "{}: {} has {} sizes, but its mesh axis has {} ranks", op, to_string(shard),
                 shard.sizes.size(), ranks);
  int64_t total = 0;
  for (const int64_t size : shard.sizes) {
    RESTRIDE_CHECK(0 <= size && size <= kMaxElements - total,
                   "{}: {} has size {}; sizes are not negative and add up to less than 2^58", op,
                   to_string(shard), size);
    total += size;
  }
}

/// The size of cut(), without listing the indices.
int64_t cut_size(int64_t extent, const Placement& placement, int64_t parts, int64_t index) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    return shard->sizes.empty() ? chunk(extent, parts, index).size() : shard->sizes[index];
  }
  if (extent == 0) return 0;
  const int64_t piece = ceil_div(extent, std::get<StridedShard>(placement).split_factor);
  return extent / piece * chunk(piece, parts, index).size() +
         chunk(extent % piece, parts, index).size();
}

}  // namespace

std::optional<int64_t> cut_dim(const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) return shard->dim;
  if (const auto* strided = std::get_if<StridedShard>(&placement)) return strided->dim;
  return std::nullopt;
}

IndexSet cut(const IndexSet& indices, const Placement& placement, int64_t parts, int64_t index) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    if (shard->sizes.empty()) return indices.take(chunk(indices.size(), parts, index));
    const int64_t begin = std::reduce(shard->sizes.begin(), shard->sizes.begin() + index);
    return indices.take({begin, begin + shard->sizes[index]});
  }
  const int64_t factor = std::get<StridedShard>(placement).split_factor;
  IndexSet result;
  for (int64_t i = 0; i < std::min(factor, indices.size()); ++i) {
    const Interval piece = chunk(indices.size(), factor, i);
    const Interval part = chunk(piece.size(), parts, index);
    result.append(indices.take({piece.begin + part.begin, piece.begin + part.end}));
  }
  return result;
}

Placements checked_placements(std::string_view op, Placements placements, const Dims& mesh_shape,
                              int ndim, DType dtype) {
  RESTRIDE_CHECK(std::ssize(placements) == mesh_shape.size(),
                 "{}: got {} for a mesh of shape {}; give one placement per mesh axis", op,
                 to_string(placements), to_string(mesh_shape));
  std::optional<ReduceOp> earlier;
  for (int axis = 0; axis < mesh_shape.size(); ++axis) {
    if (auto* shard = std::get_if<Shard>(&placements[axis])) {
      shard->dim = wrap_dim(op, shard->dim, ndim);
      check_shard(op, *shard, mesh_shape[axis]);
    } else if (auto* strided = std::get_if<StridedShard>(&placements[axis])) {
      strided->dim = wrap_dim(op, strided->dim, ndim);
      RESTRIDE_CHECK(1 <= strided->split_factor && strided->split_factor <= kMaxSplitFactor,
                     "{}: split_factor {} is outside [1, {}]", op, strided->split_factor,
                     kMaxSplitFactor);
    } else if (const auto* partial = std::get_if<Partial>(&placements[axis])) {
      check_reduction(op, partial->op, dtype);
      RESTRIDE_CHECK(
          !earlier || *earlier == partial->op || (is_linear(*earlier) && is_linear(partial->op)),
          "{}: {} mixes reductions; only sum and avg may mix", op, to_string(placements));
      earlier = partial->op;
    }
  }
  return placements;
}

Sharding::Sharding(std::string_view op, const Dims& shape, DType dtype, const Dims& mesh_shape,
                   Placements placements)
    : shape_(shape),
      dtype_(dtype),
      mesh_shape_(mesh_shape),
      placements_(checked_placements(op, std::move(placements), mesh_shape, shape.size(), dtype)) {
  checked_numel(op, shape);
  for (int d = 0; d < shape.size(); ++d) check_ragged_sizes(op, d);
}

void Sharding::check_ragged_sizes(std::string_view op, int dim) const {
  std::set<int64_t> extents = {shape_[dim]};  // of the pieces that the axes so far leave
  for (int axis = 0; axis < mesh_shape_.size(); ++axis) {
    const Placement& placement = placements_[axis];
    if (cut_dim(placement) != dim) continue;
    const auto* shard = std::get_if<Shard>(&placement);
    std::set<int64_t> next;
    for (const int64_t extent : extents) {
      if (shard != nullptr && !shard->sizes.empty()) {
        const int64_t total = std::reduce(shard->sizes.begin(), shard->sizes.end());
        RESTRIDE_CHECK(total == extent, "{}: the sizes of {} add up to {}, but it cuts {} elements",
                       op, to_string(placement), total, extent);
        next.insert(shard->sizes.begin(), shard->sizes.end());
        continue;
      }
      for (int64_t i = 0; i < mesh_shape_[axis]; ++i) {
        next.insert(cut_size(extent, placement, mesh_shape_[axis], i));
      }
    }
    extents = std::move(next);
  }
}

Region Sharding::region(int64_t rank) const {
  const Dims coordinate = unravel(rank, mesh_shape_);
  Region region = to_region(Box::whole(shape_));
  for (int axis = 0; axis < mesh_shape_.size(); ++axis) {
    if (const std::optional<int64_t> dim = cut_dim(placements_[axis])) {
      region[*dim] = cut(region[*dim], placements_[axis], mesh_shape_[axis], coordinate[axis]);
    }
  }
  return region;
}

Dims Sharding::local_shape(int64_t rank) const {
  const Dims coordinate = unravel(rank, mesh_shape_);
  Dims shape = shape_;
  for (int axis = 0; axis < mesh_shape_.size(); ++axis) {
    if (const std::optional<int64_t> dim = cut_dim(placements_[axis])) {
      int64_t& extent = shape[static_cast<int>(*dim)];
      extent = cut_size(extent, placements_[axis], mesh_shape_[axis], coordinate[axis]);
    }
  }
  return shape;
}

}  // namespace restride::plan
