#include "plan/redistribution.h"

#include <array>
#include <numeric>
#include <utility>

#include "core/dtype_traits.h"

namespace restride {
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
}

void Redistribution::find_holders(int dim, int axis, const IndexSet& held, int64_t rank_offset,
                                  const Wanted& wanted, std::vector<Holder>& holders) const {
  std::vector<SharedRun> runs = runs_within(held, wanted.region, wanted.owned);
  if (runs.empty()) return;
  const Dims& mesh = from_.mesh_shape();
  while (axis < mesh.size() && cut_dim(from_.placements()[axis]) != dim) ++axis;
  if (axis == mesh.size()) {
    holders.push_back({rank_offset, std::move(runs)});
    return;
  }
  for (int64_t i = 0; i < mesh[axis]; ++i) {
    find_holders(dim, axis + 1, cut(held, from_.placements()[axis], mesh[axis], i),
                 rank_offset + i * rank_strides_[axis], wanted, holders);
  }
}

std::optional<Region> Redistribution::owned_part(Region region, const Dims& coordinate) const {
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
                                  FunctionRef<LocalBuffer(int64_t)> source_of,
                                  FunctionRef<bool(int64_t)> is_near,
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

  const int ndim = to_.shape().size();
  std::array<std::vector<Holder>, kMaxDims> holders;
  Dims counts;
  for (int d = 0; d < ndim; ++d) {
    find_holders(d, 0, IndexSet({0, to_.shape()[d]}), 0, {region[d], (*owned)[d]}, holders[d]);
    counts.push_back(std::ssize(holders[d]));
  }
  if (product(counts) == 0) return;
  if (moves.empty()) moves.reserve(product(counts));

  int64_t aligned_rank = 0;
  for (const int axis : aligned_axes_) aligned_rank += coordinate[axis] * rank_strides_[axis];
  Dims index = Dims::filled(ndim, 0);
  do {
    int64_t first_rank = aligned_rank;
    std::array<const std::vector<SharedRun>*, kMaxDims> runs{};
    for (int d = 0; d < ndim; ++d) {
      first_rank += holders[d][index[d]].rank_offset;
      runs[d] = &holders[d][index[d]].runs;
    }
    const auto replica = std::ranges::find_if(
        replica_offsets_, [&](int64_t offset) { return is_near(first_rank + offset); });
    if (replica != replica_offsets_.end()) first_rank += *replica;
    for_each_shared_box(std::span(runs.data(), ndim), [&](const Dims& shape, const Dims& in_src,
                                                          const Dims& in_dst) {
      Move& move = moves.emplace_back(
          Move{shape, Operand::of(dst.buffer, dtype, *dst.layout, in_dst), {}, expr_});
      move.sources.reserve(summand_offsets_.size());
      for (const int64_t offset : summand_offsets_) {
        const LocalBuffer source = source_of(first_rank + offset);
        move.sources.push_back(Operand::of(source.buffer, from_.dtype(), *source.layout, in_src));
      }
    });
  } while (next_index(index, counts));
}

Plan plan_rank(const Sharding& from, const Sharding& to, int64_t rank) {
  const Layout output = Layout::contiguous(to.local_shape(rank));
  Layout input;  // of the rank last asked for
  const auto source_of = [&](int64_t source) {
    input = Layout::contiguous(from.local_shape(source));
    return LocalBuffer{1 + static_cast<int>(source), &input};
  };
  std::vector<Move> moves;
  Redistribution(from, to, from.mesh_shape() == to.mesh_shape())
      .append_moves(
          rank, {0, &output}, source_of, [&](int64_t source) { return source == rank; }, moves);
  return Plan(std::move(moves));
}

}  // namespace restride
