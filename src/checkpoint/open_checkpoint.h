#pragma once

// What a `Checkpoint` holds.

#include <mutex>

#include "checkpoint/folder/component.h"

namespace restride::checkpoint {

struct OpenCheckpoint {
  OpenCheckpoint(Path from, Component opened) : path(std::move(from)), weights(std::move(opened)) {}

  /// These refuse a name that it lacks, with any reason that it knows.
  const CatalogTensor& tensor(std::string_view op, const std::string& name) const;
  const CatalogItem& item(std::string_view op, const std::string& name) const;
  /// Fills a live catalog of some of its tensors.
  void fill(Catalog& target, const ProgressFn& progress);

  Path path;
  Component weights;
  /// Reading locates shards, which changes the catalog.
  std::mutex mutex;
};

}  // namespace restride::checkpoint
