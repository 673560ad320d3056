#pragma once

// The inside of a DistTensor, and what the files that redistribute one share.

#include "plan/schedule/changes.h"
#include "restride/distributed/dist_tensor.h"
#include "runtime/exec/plan_cache.h"

struct restride::DistTensor::State {
  Mesh mesh;
  plan::Sharding sharding;
  std::vector<Tensor> locals;
  /// Results are on its device, and come from its framework. The first local tensor, if there is
  /// one.
  Tensor like;
};

namespace restride::distributed {

/// What the library may do with a DistTensor and its users may not.
struct DistTensorAccess {
  /// The local tensors are known to fit the sharding.
  static DistTensor make(Mesh mesh, plan::Sharding sharding, std::vector<Tensor> locals,
                         const Tensor& like) {
    Tensor first = locals.empty() ? like : locals[0];
    return DistTensor(std::make_shared<const DistTensor::State>(DistTensor::State{
        std::move(mesh), std::move(sharding), std::move(locals), std::move(first)}));
  }
  static const plan::Sharding& sharding(const DistTensor& tensor) {
    return tensor.state_->sharding;
  }
  static const Tensor& like(const DistTensor& tensor) { return tensor.state_->like; }
};

struct Change {
  DistTensor from;
  DistTensor to;
  /// Quoted, for errors. Empty if it is the only one.
  std::string name{};
};

/// The changes' local tensors: all outputs, and then all inputs.
std::vector<Tensor> tensors_of(std::span<const Change> changes, size_t& num_outputs);
/// `tensors` are those, or stand in for them. Without a process, the meshes are over devices.
plan::Exchange plan_exchange(std::span<const Change> changes, std::span<const Tensor> tensors,
                             size_t num_outputs, std::optional<plan::Process> process);

/// All that a plan needs to know of a tensor, but for its local layouts.
void add_to_key(runtime::PlanKey& key, const DistTensor& tensor);

}  // namespace restride::distributed
