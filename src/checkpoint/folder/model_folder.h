#pragma once

// Opens a model's folder, and accounts for every file in it.

#include <vector>

#include "checkpoint/folder/component.h"
#include "checkpoint/folder/file_kinds.h"
#include "checkpoint/workers.h"

namespace restride::checkpoint {

/// A whole model. Each file under `root` is in a component, is a side file, or is left behind.
struct ModelFolder {
  Path root;
  std::vector<Component> components;
  /// From `root`. Each folder comes before those inside it.
  std::vector<Path> subfolders;
  std::vector<Path> side_files;
  Omissions left_behind;
};

struct OpenOptions {
  bool assume_complete = false;
  /// Where an earlier output may lie.
  Path destination{};
  /// Tensors are read only to tell whether two sets of files hold the same.
  WorkBudget budget = WorkBudget::within(kDefaultMemoryBytes);
  ProgressFn progress{};
};

/// `source` is a folder, an index, or a safetensors file. A part stands for its whole set.
ModelFolder open_model(const Path& source, const OpenOptions& options = {});

/// The model's own tensors alone.
Catalog open_weights(const Path& source);

}  // namespace restride::checkpoint
