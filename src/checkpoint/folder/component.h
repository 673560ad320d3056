#pragma once

// The parts of a model's folder that hold weights.

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/formats/file_names.h"
#include "checkpoint/formats/registry.h"
#include "checkpoint/models/config.h"

namespace restride::checkpoint {

/// One set of tensors in a model's folder: the model's own, a pooling head's, an adapter's, or one
/// network of a pipeline.
struct Component {
  /// From the model's folder.
  Path folder;
  /// The file or index that its loader opens.
  std::string entry;
  Catalog catalog;
  /// All that it was read from.
  std::vector<Path> files;
  /// Its own folder's.
  std::shared_ptr<const ModelConfig> config;
  /// The one that its folder's config describes.
  bool is_main = false;
  /// Whether its loader is known to take several files with an index, and whether it needs one.
  bool takes_index = false;
  bool needs_index = false;
  /// For a catalog with inferred shapes: the file that shows it to be complete.
  std::optional<Path> shown_whole_by{};

  /// What was done to it on opening, for the report.
  std::vector<std::string> notes{};
  /// It was Megatron's, and now has transformers' names.
  bool is_from_megatron = false;

  std::string stem() const { return *stem_of(entry); }
  /// For people: "2_Dense/model".
  std::string name() const { return folder / stem(); }
};

/// The stem that a folder's config describes, if one can be told.
std::optional<std::string> main_stem(const std::vector<std::string>& stems,
                                     const ModelConfig& config);

struct ComponentOptions {
  bool is_main = false;
  /// Its name need not be kept, unless it is one that a loader looks for.
  bool is_lone_file = false;
  /// The user vouches that absent shards of DCP's were never written.
  bool assume_complete = false;
  std::string select{};
};

/// Refuses files that are incomplete, or at odds with the config.
Component open_component(const FoundWeights& weights, Path folder,
                         std::shared_ptr<const ModelConfig> config,
                         const ComponentOptions& options);

}  // namespace restride::checkpoint
