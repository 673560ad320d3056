#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/stores/file.h"

namespace restride {

/// The files of a checkpoint, as their names and its index tell.
struct CheckpointFiles {
  std::vector<Path> weights;
  /// The index, if there is one, and the position in `weights` that it gives each tensor.
  Path index;
  std::map<std::string, size_t> file_of_tensor;
};

/// `source` is a file or a folder, here and below.
Path folder_of(const Path& source);

CheckpointFiles find_weight_files(const Path& source);

/// The config, tokenizer and licence files that travel with the weights.
std::vector<Path> find_side_files(const Path& source);

}  // namespace restride
