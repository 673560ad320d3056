#pragma once

#include "plan/sharding.h"
#include "restride/dist/dist_tensor.h"
#include "runtime/plan_cache.h"

namespace restride {

struct DistTensor::State {
  Mesh mesh;
  Sharding sharding;
  std::vector<Tensor> locals;
  /// Results are on its device, and come from its lender. The first local tensor, if there is one.
  Tensor like;
};

/// What the library may do with a DistTensor and its users may not.
struct DistTensorAccess {
  /// The local tensors are known to fit the sharding.
  static DistTensor make(Mesh mesh, Sharding sharding, std::vector<Tensor> locals,
                         const Tensor& like) {
    Tensor first = locals.empty() ? like : locals[0];
    return DistTensor(std::make_shared<const DistTensor::State>(DistTensor::State{
        std::move(mesh), std::move(sharding), std::move(locals), std::move(first)}));
  }
  static const Sharding& sharding(const DistTensor& tensor) { return tensor.state_->sharding; }
  static const Tensor& like(const DistTensor& tensor) { return tensor.state_->like; }
};

struct Change {
  DistTensor from;
  DistTensor to;
  /// Quoted, for errors. Empty if it is the only one.
  std::string name{};
};

/// All that a plan needs to know of a tensor, but for its local layouts.
void add_to_key(PlanKey& key, const DistTensor& tensor);

}  // namespace restride
