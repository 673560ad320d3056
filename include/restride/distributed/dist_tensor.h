#pragma once

// Sharded tensors, and changes from one sharding to another.

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "restride/distributed/mesh.h"
#include "restride/plan/placement.h"
#include "restride/runtime/tensor.h"

namespace restride::distributed {
struct DistTensorAccess;
}  // namespace restride::distributed

namespace restride {

class DistTensor;

struct RedistributeOptions {
  /// The result's mesh. By default that of `out`, or else the source's.
  std::optional<Mesh> mesh{};
  /// Has the result's shape, mesh and placements, and values are cast to its dtype. It may share
  /// memory with the source.
  const DistTensor* out = nullptr;
};

/// One tensor, held as a local tensor on each rank of a mesh. Copies share those tensors.
/// Between devices, and between them and the host, its ops are ordered as a blocking `copy` is.
/// On a mesh over a group, a process has only its own, and the ops are collectives of the group.
class RESTRIDE_API DistTensor {
 public:
  const Dims& shape() const;
  DType dtype() const;
  const Mesh& mesh() const;
  /// With negative dimensions wrapped.
  const Placements& placements() const;

  /// What the ranks hold, not copies of it. Over a group, this process's tensor or none.
  const std::vector<Tensor>& local() const;
  const Tensor& local(int64_t rank) const;

  /// The whole tensor, in new memory on the first rank's device; over a group, in every process.
  Tensor full(Where where = Where::current()) const;

  /// The same tensor under other placements, in new memory unless `out` is given.
  DistTensor redistribute(const Placements& placements, const RedistributeOptions& options = {},
                          Where where = Where::current()) const;

 private:
  struct State;
  friend struct distributed::DistTensorAccess;
  explicit DistTensor(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// Copies each rank's part out of `x`. Over a group, it is the `x` of the mesh's first rank.
RESTRIDE_API DistTensor distribute(const Tensor& x, const Mesh& mesh, const Placements& placements,
                                   Where where = Where::current());

/// Adopts one tensor per rank, without copying. `shape` is worked out from theirs if absent.
/// Over a group, a process gives its own tensor, or none if it is outside the mesh. That is a
/// collective, unless there is a shape and the mesh has all the group's ranks.
RESTRIDE_API DistTensor from_local(std::vector<Tensor> xs, const Mesh& mesh,
                                   const Placements& placements,
                                   const std::optional<Dims>& shape = std::nullopt);

using NamedTensors = std::map<std::string, DistTensor>;
using NamedPlacements = std::map<std::string, Placements>;

struct RedistributeAllOptions {
  std::optional<Mesh> mesh{};
  const NamedTensors* out = nullptr;
};

/// A redistribution bound to its buffers, which it keeps alive.
class RESTRIDE_API RedistributePlan {
 public:
  RedistributePlan(std::function<void()> run, NamedTensors outputs)
      : run_(std::move(run)), outputs_(std::move(outputs)) {}

  /// Writes the outputs from what the inputs hold now.
  void run(Where where = Where::current()) const;
  const NamedTensors& outputs() const { return outputs_; }

 private:
  std::function<void()> run_;
  NamedTensors outputs_;
};

/// Plans a whole model's change as one batch. The maps have the same names.
RESTRIDE_API RedistributePlan plan_redistribute(const NamedTensors& tensors,
                                                const NamedPlacements& placements,
                                                const RedistributeAllOptions& options = {});

/// Plans and runs it.
RESTRIDE_API NamedTensors redistribute_all(const NamedTensors& tensors,
                                           const NamedPlacements& placements,
                                           const RedistributeAllOptions& options = {},
                                           Where where = Where::current());

}  // namespace restride
