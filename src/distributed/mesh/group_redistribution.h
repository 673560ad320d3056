#pragma once

// Redistribution between processes: planned for this rank alone, and run as one call of the group.

#include <string>
#include <vector>

#include "distributed/mesh/state.h"

namespace restride::distributed {

struct PreparedCall;

/// Changes of sharding on meshes over one group, as one exchange. It keeps their tensors alive.
class GroupRedistribution {
 public:
  GroupRedistribution(std::string_view op, std::vector<Change> changes);

  /// A collective.
  void run();

 private:
  bool run_as_collective();
  std::shared_ptr<const PreparedCall> prepare(std::span<const Tensor> tensors,
                                              std::optional<Device> device) const;
  std::span<const Tensor> outputs() const { return std::span(tensors_).first(num_outputs_); }
  std::span<const Tensor> inputs() const { return std::span(tensors_).subspan(num_outputs_); }

  std::string_view op_;  // a literal
  std::vector<Change> changes_;
  Communicator& communicator_;
  size_t num_outputs_ = 0;
  std::vector<Tensor> tensors_;
  std::vector<const Tensor*> pointers_;
  /// Set by the first run, unless the tensors need stand-ins.
  std::shared_ptr<const PreparedCall> bound_;
};

/// In a catch block, for an error in this rank's arguments: tells the others, and throws it again.
[[noreturn]] void refuse_group_changes(std::string_view op, const Group& group);

/// "mesh (2, 2)", and its ranks unless they are all the group's, in order.
std::string describe(const Mesh& mesh);

}  // namespace restride::distributed
