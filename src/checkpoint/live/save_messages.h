#pragma once

// What the ranks of a save tell rank 0 of their state, and what it tells each of them to write.

#include "checkpoint/formats/chunked.h"

namespace restride::checkpoint {

std::string describe_state(const Catalog& state, const Path& destination);

/// All the ranks' state. A shard's `file` is its rank.
struct MergedState {
  Catalog catalog;
  std::vector<ItemToWrite> items;
};

/// Takes each rank's description. Refuses ranks that disagree, and tensors that are not whole.
MergedState merge_states(std::span<const std::string> described, const Path& destination);

/// One rank's work, before it has files.
struct SaveShare {
  Path folder;
  int64_t first_number = 0;
  Catalog target;
  std::vector<ItemToWrite> items;
};

/// One message for each rank, of a state without replicas.
std::vector<std::string> describe_shares(const MergedState& all, const Path& folder,
                                         ChunkedFiles files);
SaveShare read_share(const std::string& message, const Catalog& state, int64_t rank);

}  // namespace restride::checkpoint
