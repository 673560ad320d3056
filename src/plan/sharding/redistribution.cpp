#include "plan/sharding/redistribution.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/numbers/dtype_traits.h"

namespace restride::plan {
namespace {

/// Negative zero, because x + -0.0 keeps every x and x + 0.0 does not.
ElementBytes identity_of(ReduceOp op, DType dtype) {
  if (op == ReduceOp::kProduct) return encode_element(dtype, 1);
  return encode_element(dtype, std::complex<double>(-0.0, -0.0));
}

bool is_idempotent(ReduceOp op) {
  return op != ReduceOp::kSum && op != ReduceOp::kProduct && op != ReduceOp::kBxor;
}

/// Replaces each rank offset with those along one more axis from it.
void add_axis(std::vector<int64_t>& offsets, int64_t size, int64_t stride) {
  for (const int64_t outer : std::exchange(offsets, {})) {
    for (int64_t i = 0; i < size; ++i) offsets.push_back(outer + i * stride);
  }
}

/// Fills what `region` has beyond `owned`, peeling one dimension at a time.
void append_fills(const Region& region, const Region& owned, DType dtype, LocalBuffer dst,
                  const ElementBytes& value, std::vector<Move>& moves) {
  Region border = region;
  for (size_t d = 0; d < region.size(); ++d) {
    IndexSet gaps;
    int64_t begin = 0;
    for (const Interval interval : owned[d].intervals()) {
      gaps.append({begin, interval.begin});
      begin = interval.end;
    }
    gaps.append({begin, kMaxElements});
    border[d] = intersect(region[d], gaps);
    for_each_shared_box(region, border, [&](const Dims& shape, const Dims& start, const Dims&) {
      moves.push_back(
          {shape, Operand::of(dst.buffer, dtype, *dst.layout, start), {}, Expr::fill(value)});
    });
    border[d] = owned[d];
  }
}

/// The runs from `held` to `region`, for the indices in `owned`.
std::vector<SharedRun> runs_within(const IndexSet& held, const IndexSet& region,
                                   const IndexSet& owned) {
  if (owned.size() == region.size()) return shared_runs(held, region);
  std::vector<SharedRun> runs;
  const IndexSet shared = intersect(held, owned);
  for (const Interval interval : shared.intervals()) {
    runs.push_back(
        {held.count_below(interval.begin), region.count_below(interval.begin), interval.size()});
  }
  return runs;
}

}  // namespace

Redistribution::Redistribution(const Sharding& from, const Sharding& to, bool same_mesh)
    : from_(from),
      to_(to),
      same_mesh_(same_mesh),
      rank_strides_(Layout::contiguous(from.mesh_shape()).strides()),
      summand_offsets_{0},
      replica_offsets_{0} {
  const auto unchanged = [&](int axis) {
    return same_mesh && from.placements()[axis] == to.placements()[axis];
  };
  ReduceOp op = ReduceOp::kSum;
  int64_t divisor = 1;
  for (int axis = 0; axis < from.mesh_shape().size(); ++axis) {
    const Placement& placement = from.placements()[axis];
    const auto* partial = std::get_if<Partial>(&placement);
    if (partial != nullptr && !unchanged(axis)) {
      op = partial->op;
      if (op == ReduceOp::kAvg) divisor *= from.mesh_shape()[axis];
      add_axis(summand_offsets_, from.mesh_shape()[axis], rank_strides_[axis]);
      if (same_mesh && std::holds_alternative<Replicate>(to.placements()[axis])) {
        shared_axes_.push_back(axis);
      }
    } else if (cut_dim(placement)) {
      continue;
    } else if (same_mesh) {
      aligned_axes_.push_back(axis);
    } else {
      add_axis(replica_offsets_, from.mesh_shape()[axis], rank_strides_[axis]);
    }
  }
  for (int axis = 0; axis < to.mesh_shape().size(); ++axis) {
    const auto* partial = std::get_if<Partial>(&to.placements()[axis]);
    if (partial == nullptr || unchanged(axis) || is_idempotent(partial->op)) continue;
    const bool divides = partial->op == ReduceOp::kSum && is_floating(real_dtype(to.dtype())) &&
                         !(same_mesh && cut_dim(from.placements()[axis]));
    if (divides) {
      divisor *= to.mesh_shape()[axis];
    } else {
      owner_axes_.push_back(axis);
      identity_ = identity_of(partial->op, to.dtype());
    }
  }
  expr_ = Expr::reduce(op, divisor);
  if (!owner_axes_.empty()) shared_axes_.clear();
}

int64_t Redistribution::num_sharers() const { return std::ssize(sharers_of(0)); }

std::vector<int64_t> Redistribution::sharers_of(int64_t rank) const {
  const Dims& mesh = to_.mesh_shape();
  const Dims coordinate = unravel(rank, mesh);
  for (const int axis : shared_axes_) rank -= coordinate[axis] * rank_strides_[axis];
  std::vector<int64_t> ranks = {rank};
  for (const int axis : shared_axes_) add_axis(ranks, mesh[axis], rank_strides_[axis]);
  return ranks;
}

void Redistribution::find_holders(const Sharding& sharding, int dim, int axis, const IndexSet& held,
                                  int64_t rank_offset, const Wanted& wanted,
                                  std::vector<Holder>& holders) {
  std::vector<SharedRun> runs = runs_within(held, wanted.region, wanted.owned);
  if (runs.empty()) return;
  const Dims& mesh = sharding.mesh_shape();
  while (axis < mesh.size() && cut_dim(sharding.placements()[axis]) != dim) ++axis;
  if (axis == mesh.size()) {
    holders.push_back({rank_offset, std::move(runs)});
    return;
  }
  const int64_t stride = Layout::contiguous(mesh).strides()[axis];
  for (int64_t i = 0; i < mesh[axis]; ++i) {
    find_holders(sharding, dim, axis + 1, cut(held, sharding.placements()[axis], mesh[axis], i),
                 rank_offset + i * stride, wanted, holders);
  }
}

void Redistribution::for_each_holder(const Sharding& sharding, const Region& region,
                                     const Region& owned, HolderVisitor visit) {
  const int ndim = sharding.shape().size();
  std::array<std::vector<Holder>, kMaxDims> holders;
  Dims counts;
  for (int d = 0; d < ndim; ++d) {
    find_holders(sharding, d, 0, IndexSet({0, sharding.shape()[d]}), 0, {region[d], owned[d]},
                 holders[d]);
    counts.push_back(std::ssize(holders[d]));
  }
  if (product(counts) == 0) return;
  Dims index = Dims::filled(ndim, 0);
  do {
    int64_t rank_offset = 0;
    std::array<const std::vector<SharedRun>*, kMaxDims> runs{};
    for (int d = 0; d < ndim; ++d) {
      rank_offset += holders[d][index[d]].rank_offset;
      runs[d] = &holders[d][index[d]].runs;
    }
    visit(rank_offset, std::span(runs.data(), ndim));
  } while (next_index(index, counts));
}

int64_t Redistribution::first_source(int64_t holder_offset, int64_t target,
                                     Distance distance) const {
  for (const int axis : aligned_axes_) {
    holder_offset += target / rank_strides_[axis] % from_.mesh_shape()[axis] * rank_strides_[axis];
  }
  return holder_offset + std::ranges::min(replica_offsets_, {}, [&](int64_t offset) {
           return distance(holder_offset + offset, target);
         });
}

std::optional<Region> Redistribution::owned_part(Region region, const Dims& coordinate) const {
  if (piece_dim_) {
    int64_t pieces = 1;
    int64_t piece = 0;
    for (const int axis : shared_axes_) {
      pieces *= to_.mesh_shape()[axis];
      piece = piece * to_.mesh_shape()[axis] + coordinate[axis];
    }
    region[*piece_dim_] = cut(region[*piece_dim_], Shard(), pieces, piece);
  }
  for (const int axis : owner_axes_) {
    const std::optional<int64_t> dim =
        same_mesh_ ? cut_dim(from_.placements()[axis]) : std::nullopt;
    if (!dim) {
      if (coordinate[axis] != 0) return std::nullopt;
      continue;
    }
    // Cut as the source did, so that each rank keeps its own values where it can. Ragged sizes
    // only fit the extent that they were written for.
    Placement placement = from_.placements()[axis];
    auto* shard = std::get_if<Shard>(&placement);
    if (shard != nullptr &&
        std::reduce(shard->sizes.begin(), shard->sizes.end()) != region[*dim].size()) {
      shard->sizes.clear();
    }
    region[*dim] = cut(region[*dim], placement, to_.mesh_shape()[axis], coordinate[axis]);
  }
  return region;
}

void Redistribution::append_moves(int64_t rank, LocalBuffer dst,
                                  FunctionRef<LocalBuffer(int64_t)> source_of, Distance distance,
                                  std::vector<Move>& moves) const {
  const DType dtype = to_.dtype();
  const Dims coordinate = unravel(rank, to_.mesh_shape());
  const Region region = to_.region(rank);
  const std::optional<Region> owned = owned_part(region, coordinate);
  if (!owned) {
    moves.push_back({local_shape(region),
                     Operand::of(dst.buffer, dtype, *dst.layout),
                     {},
                     Expr::fill(identity_)});
    return;
  }
  if (!owner_axes_.empty()) append_fills(region, *owned, dtype, dst, identity_, moves);

  for_each_holder(from_, region, *owned, [&](int64_t holder_offset, auto runs) {
    const int64_t first_rank = first_source(holder_offset, rank, distance);
    for_each_shared_box(runs, [&](const Dims& shape, const Dims& in_src, const Dims& in_dst) {
      Move& move = moves.emplace_back(
          Move{shape, Operand::of(dst.buffer, dtype, *dst.layout, in_dst), {}, expr_});
      move.sources.reserve(summand_offsets_.size());
      for (const int64_t offset : summand_offsets_) {
        const LocalBuffer source = source_of(first_rank + offset);
        move.sources.push_back(Operand::of(source.buffer, from_.dtype(), *source.layout, in_src));
      }
    });
  });
}

void Redistribution::for_each_read(int64_t source, Distance distance, ReadVisitor visit) const {
  const Dims coordinate = unravel(source, from_.mesh_shape());
  int64_t holder_offset = 0;
  int64_t first_summand = source;
  for (int axis = 0; axis < coordinate.size(); ++axis) {
    const int64_t share = coordinate[axis] * rank_strides_[axis];
    if (cut_dim(from_.placements()[axis])) holder_offset += share;
    if (std::ranges::binary_search(summand_offsets_, share)) first_summand -= share;
  }
  const Dims& mesh = to_.mesh_shape();
  std::vector<int64_t> replicas = {0};
  for (int axis = 0; axis < mesh.size(); ++axis) {
    if (cut_dim(to_.placements()[axis])) continue;
    add_axis(replicas, mesh[axis], Layout::contiguous(mesh).strides()[axis]);
  }
  const Region held = from_.region(source);
  for_each_holder(to_, held, held, [&](int64_t target_offset, auto runs) {
    for (const int64_t replica : replicas) {
      const int64_t target = target_offset + replica;
      if (first_source(holder_offset, target, distance) != first_summand) continue;
      if (piece_dim_ || !owner_axes_.empty()) {
        visit_owned(held, target, visit);
        continue;
      }
      for_each_shared_box(runs, [&](const Dims& shape, const Dims&, const Dims& in_src) {
        visit(target, shape, in_src);
      });
    }
  });
}

/// For a target that takes only a part of its shard from the source.
void Redistribution::visit_owned(const Region& held, int64_t target, ReadVisitor visit) const {
  const Region region = to_.region(target);
  const std::optional<Region> owned = owned_part(region, unravel(target, to_.mesh_shape()));
  if (!owned) return;
  std::array<std::vector<SharedRun>, kMaxDims> runs;
  std::array<const std::vector<SharedRun>*, kMaxDims> pointers{};
  for (size_t d = 0; d < held.size(); ++d) {
    pointers[d] = &(runs[d] = runs_within(held[d], region[d], (*owned)[d]));
  }
  for_each_shared_box(
      std::span(pointers.data(), held.size()),
      [&](const Dims& shape, const Dims& in_src, const Dims&) { visit(target, shape, in_src); });
}

}  // namespace restride::plan
