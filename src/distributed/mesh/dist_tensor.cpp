#include "restride/distributed/dist_tensor.h"

#include "core/check.h"
#include "core/text.h"
#include "distributed/communicator.h"
#include "distributed/mesh/group_redistribution.h"
#include "distributed/mesh/state.h"

namespace restride {
namespace {

constexpr std::string_view kFromLocal = "from_local";

/// What one rank has.
struct Local {
  DType dtype;
  Dims shape;
};

/// Adds up, along each dimension, the ranks that differ only on the axes that cut it.
Dims infer_global_shape(std::span<const Local> xs, const Mesh& mesh, const Placements& placements) {
  Dims shape = Dims::filled(xs[0].shape.size(), 0);
  for (int64_t rank = 0; rank < mesh.size(); ++rank) {
    const Dims coordinate = unravel(rank, mesh.shape());
    for (int d = 0; d < shape.size(); ++d) {
      bool counts = true;
      for (int axis = 0; axis < mesh.ndim(); ++axis) {
        counts &= coordinate[axis] == 0 || plan::cut_dim(placements[axis]) == d;
      }
      if (counts) shape[d] = std::min(shape[d] + xs[rank].shape[d], kMaxElements + 1);
    }
  }
  return shape;
}

void check_local_shape(const plan::Sharding& sharding, int64_t rank, const Dims& shape) {
  const Dims expected = sharding.local_shape(rank);
  RESTRIDE_CHECK(shape == expected,
                 "from_local: rank {} has shape {}, but {} of shape {} gives it {}; a ragged "
                 "split needs Shard(dim, sizes=[...])",
                 rank, to_string(shape), to_string(sharding.placements()),
                 to_string(sharding.shape()), to_string(expected));
}

plan::Sharding sharding_of(std::span<const Local> xs, const Mesh& mesh,
                           const Placements& placements, const std::optional<Dims>& shape) {
  const auto& [dtype, first] = xs[0];
  for (const Local& x : xs) {
    RESTRIDE_CHECK(x.dtype == dtype && x.shape.size() == first.size(),
                   "from_local: rank {} has {} {} and rank 0 has {} {}; all need one dtype and one "
                   "number of dimensions",
                   &x - xs.data(), to_string(x.dtype), to_string(x.shape), to_string(dtype),
                   to_string(first));
  }
  const Dims global =
      shape ? *shape
            : infer_global_shape(xs, mesh,
                                 plan::checked_placements(kFromLocal, placements, mesh.shape(),
                                                          first.size(), dtype));
  plan::Sharding sharding(kFromLocal, global, dtype, mesh.shape(), placements);
  for (int64_t rank = 0; rank < mesh.size(); ++rank)
    check_local_shape(sharding, rank, xs[rank].shape);
  return sharding;
}

DistTensor from_own(const std::vector<Tensor>& xs, const Mesh& mesh, const Placements& placements,
                    const std::optional<Dims>& shape) {
  const Group& group = *mesh.group();
  const std::optional<int64_t> own = mesh.own_rank();
  const auto check_count = [](int64_t rank, int64_t count, bool is_member) {
    RESTRIDE_CHECK(count == (is_member ? 1 : 0),
                   "from_local: rank {} of the group gave {} tensors; each rank in the mesh gives "
                   "its own, and the others none",
                   rank, count);
  };
  if (shape && mesh.size() == group.size()) {
    check_count(group.rank(), std::ssize(xs), /*is_member=*/true);
    plan::Sharding sharding(kFromLocal, *shape, xs[0].dtype(), mesh.shape(), placements);
    check_local_shape(sharding, *own, xs[0].shape());
    return distributed::DistTensorAccess::make(mesh, std::move(sharding), xs, xs[0]);
  }

  std::string text = std::to_string(xs.size());
  if (!xs.empty()) {
    text += fmt::format(" {} {}", static_cast<int>(xs[0].device().type),
                        static_cast<int>(xs[0].dtype()));
    for (const int64_t size : xs[0].shape()) text += fmt::format(" {}", size);
  }
  const std::string line =
      fmt::format("from_local as {} on {}{}", to_string(placements), distributed::describe(mesh),
                  shape ? " with shape " + to_string(*shape) : "");
  const distributed::GroupLock lock(kFromLocal, *group.communicator());
  std::vector<std::vector<int64_t>> told;
  for (const std::string& other : group.communicator()->share(kFromLocal, line, text)) {
    told.emplace_back();
    for (const std::string_view word : split(other, ' ')) told.back().push_back(*parse_int(word));
  }
  std::vector<bool> is_member(group.size());
  for (const int64_t rank : mesh.ranks()) is_member[rank] = true;
  for (int64_t rank = 0; rank < group.size(); ++rank)
    check_count(rank, told[rank][0], is_member[rank]);
  std::vector<Local> locals;
  for (const int64_t rank : mesh.ranks()) {
    locals.push_back({static_cast<DType>(told[rank][2]), Dims(std::span(told[rank]).subspan(3))});
  }
  plan::Sharding sharding = sharding_of(locals, mesh, placements, shape);
  const Device device{static_cast<DeviceType>(told[mesh.ranks()[0]][1]), Device::kCurrent};
  return distributed::DistTensorAccess::make(mesh, std::move(sharding), xs,
                                             own ? xs[0] : empty({0}, locals[0].dtype, device));
}

}  // namespace

void distributed::add_to_key(runtime::PlanKey& key, const DistTensor& tensor) {
  key.add(tensor.shape()).add(tensor.mesh().shape()).add(static_cast<int64_t>(tensor.dtype()));
  for (const int64_t rank : tensor.mesh().ranks()) key.add(rank);
  for (const Placement& placement : tensor.placements()) {
    key.add(static_cast<int64_t>(placement.index())).add(plan::cut_dim(placement).value_or(0));
    if (const auto* shard = std::get_if<Shard>(&placement)) {
      key.add(std::ssize(shard->sizes));
      for (const int64_t size : shard->sizes) key.add(size);
    } else if (const auto* strided = std::get_if<StridedShard>(&placement)) {
      key.add(strided->split_factor);
    } else if (const auto* partial = std::get_if<Partial>(&placement)) {
      key.add(static_cast<int64_t>(partial->op));
    }
  }
}

const Dims& DistTensor::shape() const { return state_->sharding.shape(); }
DType DistTensor::dtype() const { return state_->sharding.dtype(); }
const Mesh& DistTensor::mesh() const { return state_->mesh; }
const Placements& DistTensor::placements() const { return state_->sharding.placements(); }
const std::vector<Tensor>& DistTensor::local() const { return state_->locals; }

const Tensor& DistTensor::local(int64_t rank) const {
  if (rank < 0 || rank >= mesh().size()) {
    fail<IndexError>("local: rank {} is outside [0, {})", rank, mesh().size());
  }
  if (!mesh().group()) return state_->locals[rank];
  RESTRIDE_CHECK(rank == mesh().own_rank(), "local: rank {} is in another process; leave it out",
                 rank);
  return state_->locals[0];
}

DistTensor from_local(std::vector<Tensor> xs, const Mesh& mesh, const Placements& placements,
                      const std::optional<Dims>& shape) {
  if (mesh.group()) return from_own(xs, mesh, placements, shape);
  RESTRIDE_CHECK(std::ssize(xs) == mesh.size(),
                 "from_local: got {} tensors for a mesh of {} ranks; give one per rank", xs.size(),
                 mesh.size());
  std::vector<Local> locals;
  for (int64_t rank = 0; rank < mesh.size(); ++rank) {
    const Tensor& x = xs[rank];
    RESTRIDE_CHECK(x.device() == mesh.devices()[rank],
                   "from_local: rank {} has a tensor on {}; the mesh puts that rank on {}", rank,
                   to_string(x.device()), to_string(mesh.devices()[rank]));
    locals.push_back({x.dtype(), x.shape()});
  }
  const Tensor like = xs[0];
  return distributed::DistTensorAccess::make(mesh, sharding_of(locals, mesh, placements, shape),
                                             std::move(xs), like);
}

}  // namespace restride
