#pragma once

#include "plan/sharding.h"
#include "restride/dist/dist_tensor.h"

namespace restride {

struct DistTensor::State {
  Mesh mesh;
  Sharding sharding;
  std::vector<Tensor> locals;
};

/// What the library may do with a DistTensor and its users may not.
struct DistTensorAccess {
  /// The local tensors are known to fit the sharding.
  static DistTensor make(Mesh mesh, Sharding sharding, std::vector<Tensor> locals) {
    return DistTensor(std::make_shared<const DistTensor::State>(
        DistTensor::State{std::move(mesh), std::move(sharding), std::move(locals)}));
  }
  static const Sharding& sharding(const DistTensor& tensor) { return tensor.state_->sharding; }
};

}  // namespace restride
