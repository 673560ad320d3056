#pragma once

// Decides which of a folder's files belong together.

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/formats/file_names.h"

namespace restride::checkpoint {

struct WeightIndex {
  Path path;
  std::map<std::string, Path> file_of_tensor;
  /// Of all tensors, if it says.
  std::optional<int64_t> total_bytes;
};

WeightIndex read_index(const Path& path);

/// The files that together hold one set of tensors: a file, numbered parts, or shards.
struct WeightFiles {
  std::string stem;
  std::vector<Path> weights;
  /// Beside DCP's shards, only its names count: the files that it gives are a later merge's.
  std::optional<WeightIndex> index{};
  bool are_shards = false;
};

/// Sorts one folder's safetensors files and indexes, by stem. A stem has several entries where the
/// folder holds it in several forms, the one that loaders prefer first. Parts that an index has
/// superseded are in none.
std::map<std::string, std::vector<WeightFiles>> group_weight_files(std::span<const Path> files);

/// The set that `file` indexes or is a part of, or else that file alone. `files` are its folder's.
WeightFiles weight_files_of(const Path& file, std::span<const Path> files);

/// Refuses repeats, and holes among the parts. It gives the name of a shard that is absent, which
/// may be no fault: a rank of DCP's that has nothing to save writes no file.
std::optional<Path> check_numbering(const WeightFiles& files);

}  // namespace restride::checkpoint
