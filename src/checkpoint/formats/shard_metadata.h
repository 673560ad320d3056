#pragma once

// What a shard file's metadata says about its tensors: PyTorch DCP's offsets, and our own record.
// docs/reference/checkpoints.md specifies both.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/formats/safetensors.h"
#include "plan/sharding/region.h"

namespace restride::checkpoint {

inline constexpr int64_t kFormatVersion = 1;
/// Keys of a header's metadata. The files that one run writes for a set of tensors share its id,
/// and the first has a list of the folder's other files.
inline constexpr const char* kRunKey = "restride.run";
inline constexpr const char* kManifestKey = "restride.files";
/// Shard numbers have five digits, so that file names sort by rank.
inline constexpr int64_t kMaxRanks = 99'999;

struct RankInfo {
  int64_t rank;
  int64_t num_ranks;
  std::string layout;
  /// The file or index that the model's loader opens. Empty in the shards of release 0.1.0.
  std::string entry{};
};

struct ShardInfo {
  plan::Region region;
  /// DCP does not store it. There it is the shard's far corner, and the furthest one counts.
  Dims global_shape;
  /// The tensor that this is one more replica of, or "".
  std::string same_as{};
};

struct ShardMetadata {
  /// Only in our own files.
  std::optional<RankInfo> rank;
  /// One per tensor of the header, in its order.
  std::vector<ShardInfo> shards;
};

bool has_shard_metadata(const Header& header);

/// Removes the sharding from the header's metadata and returns it, checked against the tensors.
/// Nothing for a file that holds whole tensors.
std::optional<ShardMetadata> take_shard_metadata(Header& header, const Path& path);

struct ShardToWrite {
  const plan::Region* region = nullptr;
  const Dims* global_shape = nullptr;
  /// False if offsets alone would misdescribe this tensor, on any rank.
  bool dcp_can_read = true;
  const std::string* same_as = nullptr;
};

/// `shards` has one entry per tensor of the header.
void add_shard_metadata(Header& header, const RankInfo& rank,
                        const std::vector<ShardToWrite>& shards);

}  // namespace restride::checkpoint
