#include "checkpoint/live/live_state.h"

#include "checkpoint/transfer/boxes.h"
#include "distributed/mesh/state.h"

namespace restride::checkpoint {

void LiveState::add(const std::string& name, const Tensor& local, const Dims& shape,
                    const TensorPart& part) {
  plan::Region region;
  try {
    region = region_of(shape, part);
  } catch (const ValueError& error) {
    fail("{}: tensor {} has shape {}, and {}", op, quote(name), to_string(shape), error.what());
  }
  add_region(name, local, shape, std::move(region));
}

void LiveState::add(const std::string& name, const DistTensor& tensor) {
  for (const Placement& placement : tensor.placements()) {
    RESTRIDE_CHECK(!std::holds_alternative<Partial>(placement),
                   "{}: tensor {} is {}; redistribute it first", op, quote(name),
                   to_string(placement));
  }
  const plan::Sharding& sharding = distributed::DistTensorAccess::sharding(tensor);
  for (int64_t rank = tensor.mesh().own_rank().value_or(0); const Tensor& local : tensor.local()) {
    add_region(name, local, tensor.shape(), sharding.region(rank++));
  }
}

void LiveState::add_region(const std::string& name, const Tensor& local, const Dims& shape,
                           plan::Region region) {
  CatalogTensor& tensor =
      catalog.tensors.try_emplace(name, CatalogTensor{local.dtype(), shape, {}}).first->second;
  RESTRIDE_CHECK(tensor.dtype == local.dtype(), "{}: tensor {} has parts of {} and of {}", op,
                 quote(name), to_string(tensor.dtype), to_string(local.dtype()));
  tensor.pieces.push_back({catalog.intern(std::move(region)), catalog.live.size(), 0});
  catalog.live.push_back(local);
}

void LiveState::add_plain(const std::string& name, const Tensor& tensor) {
  add(name, tensor, tensor.shape(), {tensor.shape()});
  plain.insert(name);
}

}  // namespace restride::checkpoint
