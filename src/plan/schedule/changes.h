#pragma once

// Plans changes of sharding, in one process or between many.

#include <span>

#include "plan/schedule/exchange.h"
#include "plan/sharding/redistribution.h"

namespace restride::plan {

/// One side of a change.
struct Holding {
  const Sharding* sharding;
  /// For each rank of the mesh, its process; in one process, a number for its device.
  std::span<const int64_t> owners;
  /// This process's tensors: one for each rank, or its own rank's, or none.
  std::vector<LocalBuffer> locals;
};

struct ShardingChange {
  Holding from;
  Holding to;
  bool is_same_mesh = false;
};

/// One process among several.
struct Process {
  int rank = 0;
  /// For each process, a number that it shares with the others on its host.
  std::span<const int> hosts;
};

/// What `process` sends and writes. Of several replicas it reads its own, or else one on its host,
/// and processes spread their choices. Without one, all ranks are in this process: there is then
/// one phase, and a rank prefers a replica on its own device.
Exchange plan_changes(std::span<const ShardingChange> changes, std::optional<Process> process);

}  // namespace restride::plan
