#include "restride/distributed/collectives.h"

#include <algorithm>

#include "core/check.h"
#include "core/shape.h"
#include "core/text.h"
#include "ops/common.h"
#include "plan/schedule/collectives.h"
#include "runtime/device/call_site.h"

namespace restride {
namespace {

constexpr int64_t kMaxLinks = 32;

struct RankLine {
  std::vector<int64_t> ranks;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};

int axis_of(std::string_view op, const Mesh& mesh, const std::variant<int64_t, std::string>& axis) {
  if (const auto* number = std::get_if<int64_t>(&axis)) {
    if (*number < -mesh.ndim() || *number >= mesh.ndim()) {
      fail<IndexError>("{}: axis {} is outside [{}, {})", op, *number, -mesh.ndim(), mesh.ndim());
    }
    return wrap_dim(op, *number, mesh.ndim());
  }
  const auto found = std::ranges::find(mesh.names(), std::get<std::string>(axis));
  if (found != mesh.names().end()) return static_cast<int>(found - mesh.names().begin());
  std::string names;
  for (const std::string& name : mesh.names()) names += fmt::format(" {}", quote(name));
  fail("{}: the mesh has no axis named {}; its names are{}", op, quote(std::get<std::string>(axis)),
       names.empty() ? " not set" : names);
}

std::vector<RankLine> groups_of(std::string_view op, const std::vector<Tensor>& xs,
                                const CollectiveOptions& options) {
  ops::check_one_device_type(op, xs);
  RESTRIDE_CHECK(1 <= options.num_links && options.num_links <= kMaxLinks,
                 "{}: num_links is {}; it must be from 1 to {}", op, options.num_links, kMaxLinks);
  RESTRIDE_CHECK(options.mesh || !options.axis, "{}: got an axis but no mesh; give both", op);
  int64_t size = std::ssize(xs);
  int64_t stride = 1;
  if (const std::optional<Mesh>& mesh = options.mesh) {
    RESTRIDE_CHECK(!mesh->group(), "{}: the mesh is over a group; call the group's own {}", op, op);
    RESTRIDE_CHECK(size == mesh->size(),
                   "{}: got {} tensors for a mesh of {} ranks; give one per rank", op, size,
                   mesh->size());
    for (int64_t rank = 0; rank < size; ++rank) {
      RESTRIDE_CHECK(xs[rank].device() == mesh->devices()[rank],
                     "{}: rank {} has a tensor on {}; the mesh puts that rank on {}", op, rank,
                     to_string(xs[rank].device()), to_string(mesh->devices()[rank]));
    }
    if (options.axis) {
      const int axis = axis_of(op, *mesh, *options.axis);
      size = mesh->shape()[axis];
      stride = Layout::contiguous(mesh->shape()).strides()[axis];
    }
  }
  std::vector<RankLine> groups(xs.size() / size);
  for (int64_t rank = 0; rank < std::ssize(xs); ++rank) {
    RankLine& group = groups[rank / (stride * size) * stride + rank % stride];
    group.ranks.push_back(rank);
    group.inputs.push_back(xs[rank]);
  }
  return groups;
}

void allocate_outputs(std::string_view op, RankLine& group,
                      FunctionRef<Dims(int64_t rank)> shape_of) {
  for (const Tensor& input : group.inputs) {
    const Dims shape = shape_of(std::ssize(group.outputs));
    checked_numel(op, shape);
    group.outputs.push_back(runtime::new_result(op, shape, input.dtype(), input.device(), input));
  }
}

/// The shape of `rank`'s piece of `shape`.
Dims piece_shape(Dims shape, std::optional<int> split_dim, int64_t ranks, int64_t rank) {
  if (split_dim) shape[*split_dim] = chunk(shape[*split_dim], ranks, rank).size();
  return shape;
}

std::optional<int> wrap_optional_dim(std::string_view op, std::optional<int64_t> dim, int ndim) {
  return dim ? std::optional(wrap_dim(op, *dim, ndim)) : std::nullopt;
}

std::vector<Tensor> outputs_by_rank(const std::vector<RankLine>& groups,
                                    std::vector<Tensor> by_rank) {
  for (const RankLine& group : groups) {
    for (size_t i = 0; i < group.ranks.size(); ++i) by_rank[group.ranks[i]] = group.outputs[i];
  }
  return by_rank;
}

runtime::Crossing crossing_of(const CollectiveOptions& options) {
  return {.topology = options.topology, .num_links = static_cast<int>(options.num_links)};
}

std::vector<Tensor> reduce_among(std::string_view op, const std::vector<Tensor>& xs,
                                 std::optional<int64_t> dim, Reduction reduction,
                                 const CollectiveOptions& options) {
  std::vector<RankLine> groups = groups_of(op, xs, options);
  const runtime::Crossing crossing = crossing_of(options);
  for (RankLine& group : groups) {
    ops::check_reducible(op, group.inputs, reduction);
    const Dims& shape = group.inputs[0].shape();
    const int64_t ranks = std::ssize(group.ranks);
    const std::optional<int> split = wrap_optional_dim(op, dim, shape.size());
    allocate_outputs(op, group,
                     [&](int64_t rank) { return piece_shape(shape, split, ranks, rank); });
    const plan::Expr expr = plan::Expr::over(ranks, reduction);
    ops::run_op(
        op,
        runtime::PlanKey::begin(runtime::PlanKind::kReduceAmong).add(split.value_or(-1)).add(expr),
        group.outputs, group.inputs, &crossing, [&](plan::OpTensors tensors) {
          return plan::plan_local_collective(tensors, split, 0, expr);
        });
  }
  return outputs_by_rank(groups, xs);
}

std::vector<Tensor> exchange(std::string_view op, const std::vector<Tensor>& xs,
                             std::optional<int64_t> split_dim, int64_t concat_dim,
                             const CollectiveOptions& options) {
  std::vector<RankLine> groups = groups_of(op, xs, options);
  const runtime::Crossing crossing = crossing_of(options);
  for (RankLine& group : groups) {
    const int ndim = group.inputs[0].ndim();
    const int64_t ranks = std::ssize(group.ranks);
    const std::optional<int> split = wrap_optional_dim(op, split_dim, ndim);
    const int concat = wrap_dim(op, concat_dim, ndim);
    const Dims joined = ops::joined_shape(op, group.inputs, concat);
    allocate_outputs(op, group, [&](int64_t rank) {
      if (split != concat) return piece_shape(joined, split, ranks, rank);
      // Each input is cut by itself, which differs from cutting their sum.
      Dims shape = joined;
      shape[concat] = 0;
      for (const Tensor& x : group.inputs)
        shape[concat] += chunk(x.shape()[concat], ranks, rank).size();
      return shape;
    });
    ops::run_op(
        op,
        runtime::PlanKey::begin(runtime::PlanKind::kExchange).add(split.value_or(-1)).add(concat),
        group.outputs, group.inputs, &crossing, [&](plan::OpTensors tensors) {
          return plan::plan_local_collective(tensors, split, concat, {});
        });
  }
  return outputs_by_rank(groups, xs);
}

}  // namespace

std::vector<Tensor> reduce_scatter(const std::vector<Tensor>& xs, int64_t dim, Reduction op,
                                   const CollectiveOptions& options, Where where) {
  const runtime::CallScope scope(where);
  return reduce_among("reduce_scatter", xs, dim, op, options);
}

std::vector<Tensor> all_reduce(const std::vector<Tensor>& xs, Reduction op,
                               const CollectiveOptions& options, Where where) {
  const runtime::CallScope scope(where);
  return reduce_among("all_reduce", xs, std::nullopt, op, options);
}

std::vector<Tensor> all_gather(const std::vector<Tensor>& xs, int64_t dim,
                               const CollectiveOptions& options, Where where) {
  const runtime::CallScope scope(where);
  return exchange("all_gather", xs, std::nullopt, dim, options);
}

std::vector<Tensor> all_to_all(const std::vector<Tensor>& xs, int64_t split_dim, int64_t concat_dim,
                               const CollectiveOptions& options, Where where) {
  const runtime::CallScope scope(where);
  return exchange("all_to_all", xs, split_dim, concat_dim, options);
}

}  // namespace restride
