#pragma once

#include <string>
#include <vector>

#include "dist/state.h"

namespace restride {

struct PreparedCall;

/// Changes of sharding on meshes over one group, as one exchange. It keeps their tensors alive.
class GroupRedistribution {
 public:
  GroupRedistribution(std::string_view op, std::vector<Change> changes);

  /// A collective.
  void run();

 private:
  bool run_as_collective();
  std::shared_ptr<const PreparedCall> prepare(std::span<const Tensor* const> tensors,
                                              bool uses_fabric) const;

  std::string op_;
  std::vector<Change> changes_;
  Communicator& communicator_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
  /// Set by the first run, unless the tensors need copies.
  std::shared_ptr<const PreparedCall> bound_;
  std::vector<const Tensor*> bound_tensors_;
};

/// In a catch block, for an error in this rank's arguments: tells the others, and throws it again.
[[noreturn]] void refuse_group_changes(std::string_view op, const Group& group);

/// "mesh (2, 2)", and its ranks unless they are all the group's, in order.
std::string describe(const Mesh& mesh);

}  // namespace restride
