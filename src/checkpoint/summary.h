#pragma once

// The table that `restride inspect` prints.

#include <string>
#include <vector>

#include "checkpoint/catalog.h"

namespace restride::checkpoint {

/// A checkpoint's layout, for people.
struct CheckpointSummary {
  struct Row {
    std::string name;
    std::string dtype;
    std::string shape;
    /// "whole", "replicated x4" or "dim 0 / 2, dim 1 / 2 in 3 segments".
    std::string split;
    /// The shapes that the ranks hold.
    std::string local_shapes;
  };

  std::string name;
  std::string layout;
  std::vector<CatalogFile> files;
  std::vector<Row> tensors;
  /// Without replicas or headers.
  int64_t tensor_bytes = 0;
};

CheckpointSummary summarize(const Catalog& catalog, std::string component);

}  // namespace restride::checkpoint
