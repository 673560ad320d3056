#pragma once

// Opens a model's folder, and accounts for every file in it.

#include <vector>

#include "checkpoint/folder/component.h"
#include "checkpoint/folder/file_kinds.h"
#include "checkpoint/transfer/workers.h"

namespace restride::checkpoint {

/// A whole model. Each file under `root` is in a component, is a side file, or is left behind.
struct ModelFolder {
  Path root;
  std::vector<Component> components;
  /// From `root`. Each folder comes before those inside it.
  std::vector<Path> subfolders;
  std::vector<Path> side_files;
  Omissions left_behind;
  /// The side files and subfolders that are not under `root`, and where they are.
  std::map<Path, Path> borrowed;
  /// A config was given, and the model has one of its own.
  bool declines_config = false;

  Path origin(const Path& side_file) const {
    return borrowed.contains(side_file) ? borrowed.at(side_file) : root / side_file;
  }
};

struct OpenOptions {
  SourceOptions source{};
  /// Where an earlier output may lie.
  Path destination{};
  /// Tensors are read only to tell whether two sets of files hold the same.
  WorkBudget budget = WorkBudget::within(kDefaultMemoryBytes);
  ProgressFn progress{};
  /// The earlier output may have other tensors than the source.
  bool renames = false;
};

/// `source` is a folder, an index, or a file of weights. A part stands for its whole set.
ModelFolder open_model(const Path& source, const OpenOptions& options = {});

/// The model's own tensors alone.
Component open_weights(const Path& source, const SourceOptions& options = {});

}  // namespace restride::checkpoint
