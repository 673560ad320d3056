#pragma once

// What each rank of a sender says that it holds, and the one catalog that a receiver makes of that.
// A *part* is one of a rank's local tensors.

#include <unordered_map>

#include "checkpoint/catalog.h"
#include "checkpoint/sync/conversation.h"

namespace restride::checkpoint::weight_sync {

/// The body of a "catalog". Parts are numbered as `live` has them.
Json describe_parts(const Catalog& state);
/// Refuses a state whose names, dtypes, shapes or regions are not those that were described.
void check_same_parts(const Json& before, const Json& now);

struct RemotePart {
  int64_t rank = 0;
  int64_t number = 0;
  DType dtype = DType::kUInt8;
};

struct SenderCatalog {
  /// Its file number i stands for `parts[i]`, in row-major order.
  Catalog catalog;
  std::vector<RemotePart> parts;
  /// By rank: how many it has, and the shapes of those in `parts`.
  std::vector<int64_t> num_parts;
  std::vector<std::unordered_map<int64_t, Dims>> shapes;
};

/// Of several replicas it takes one on this host, and else goes round them from `spread` on, so
/// that all of them serve. Refuses ranks that disagree, and lists tensors that are not whole as
/// left out.
SenderCatalog merge_catalogs(std::span<const Message> described, const std::vector<bool>& is_near,
                             uint64_t spread, const Path& address);

}  // namespace restride::checkpoint::weight_sync
