#pragma once

// The table of formats.

#include "checkpoint/formats/open_folder.h"

namespace restride::checkpoint {

inline constexpr const char* kSafetensors = "safetensors";
/// Safetensors too, with other tensors and file names.
inline constexpr const char* kVllm = "vllm";

/// A set of weights, with its format's name and its folder.
struct FoundWeights : WeightSet {
  std::string format;
  std::shared_ptr<OpenFolder> folder;

  /// Its files and subfolders, and then any index.
  std::vector<Path> paths() const;
  /// What a user would give as the source.
  Path entry() const { return folder->path() / index.value_or(files.front()); }
};

struct WeightSearch {
  /// Only the set that this file is one of. If no format knows it, it is taken for safetensors.
  std::optional<std::string> named{};
  std::optional<std::string> only_format{};
};

/// What the first format to find any has found among these `names` of a folder.
std::vector<FoundWeights> find_weights(const Path& folder, std::vector<std::string> names,
                                       const WeightSearch& search);

/// Null for safetensors and vLLM's. Refuses a format that is unknown, or is only read.
std::unique_ptr<ChunkWriter> writer_of(const std::string& format);

}  // namespace restride::checkpoint
