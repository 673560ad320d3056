#pragma once

#include <span>

#include "plan/exchange.h"
#include "plan/redistribution.h"

namespace restride {

/// One side of a change of sharding between processes.
struct Holding {
  const Sharding* sharding;
  /// The process of each rank of the mesh.
  std::span<const int64_t> processes;
  /// This process's tensor. Unused if it is not in the mesh.
  LocalBuffer local;
};

struct GroupChange {
  Holding from;
  Holding to;
};

/// What process `rank` sends and writes. `hosts` has an entry per process. Of several replicas a
/// process reads its own, or else one on its host, and processes spread their choices.
Exchange plan_group_changes(std::span<const GroupChange> changes, std::span<const int> hosts,
                            int rank);

}  // namespace restride
