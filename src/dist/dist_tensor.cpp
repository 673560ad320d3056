#include "restride/dist/dist_tensor.h"

#include "core/check.h"
#include "dist/state.h"

namespace restride {
namespace {

/// Adds up, along each dimension, the ranks that differ only on the axes that cut it.
Dims infer_global_shape(const std::vector<Tensor>& xs, const Mesh& mesh,
                        const Placements& placements) {
  Dims shape = Dims::filled(xs[0].ndim(), 0);
  for (int64_t rank = 0; rank < mesh.size(); ++rank) {
    const Dims coordinate = unravel(rank, mesh.shape());
    for (int d = 0; d < shape.size(); ++d) {
      bool counts = true;
      for (int axis = 0; axis < mesh.ndim(); ++axis) {
        counts &= coordinate[axis] == 0 || cut_dim(placements[axis]) == d;
      }
      if (counts) shape[d] = std::min(shape[d] + xs[rank].shape()[d], kMaxElements + 1);
    }
  }
  return shape;
}

}  // namespace

const Dims& DistTensor::shape() const { return state_->sharding.shape(); }
DType DistTensor::dtype() const { return state_->sharding.dtype(); }
const Mesh& DistTensor::mesh() const { return state_->mesh; }
const Placements& DistTensor::placements() const { return state_->sharding.placements(); }
const std::vector<Tensor>& DistTensor::local() const { return state_->locals; }

const Tensor& DistTensor::local(int64_t rank) const {
  if (rank < 0 || rank >= mesh().size()) {
    fail<IndexError>("local: rank {} is outside [0, {})", rank, mesh().size());
  }
  return state_->locals[rank];
}

DistTensor from_local(std::vector<Tensor> xs, const Mesh& mesh, const Placements& placements,
                      const std::optional<Dims>& shape) {
  constexpr std::string_view kOp = "from_local";
  RESTRIDE_CHECK(std::ssize(xs) == mesh.size(),
                 "from_local: got {} tensors for a mesh of {} ranks; give one per rank", xs.size(),
                 mesh.size());
  const DType dtype = xs[0].dtype();
  for (int64_t rank = 0; rank < mesh.size(); ++rank) {
    const Tensor& x = xs[rank];
    RESTRIDE_CHECK(x.dtype() == dtype && x.ndim() == xs[0].ndim(),
                   "from_local: rank {} has {} {} and rank 0 has {} {}; all need one dtype and one "
                   "number of dimensions",
                   rank, to_string(x.dtype()), to_string(x.shape()), to_string(dtype),
                   to_string(xs[0].shape()));
    RESTRIDE_CHECK(x.device() == mesh.devices()[rank],
                   "from_local: rank {} has a tensor on {}; the mesh puts that rank on {}", rank,
                   to_string(x.device()), to_string(mesh.devices()[rank]));
  }
  const Dims global =
      shape ? *shape
            : infer_global_shape(
                  xs, mesh, checked_placements(kOp, placements, mesh.shape(), xs[0].ndim(), dtype));
  Sharding sharding(kOp, global, dtype, mesh.shape(), placements);
  for (int64_t rank = 0; rank < mesh.size(); ++rank) {
    const Dims expected = sharding.local_shape(rank);
    RESTRIDE_CHECK(xs[rank].shape() == expected,
                   "from_local: rank {} has shape {}, but {} of shape {} gives it {}; a ragged "
                   "split needs Shard(dim, sizes=[...])",
                   rank, to_string(xs[rank].shape()), to_string(placements), to_string(global),
                   to_string(expected));
  }
  return DistTensorAccess::make(mesh, std::move(sharding), std::move(xs));
}

}  // namespace restride
