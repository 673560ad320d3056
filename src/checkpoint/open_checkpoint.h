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

  Path path;
  Component weights;
  /// Reading locates shards, which changes the catalog.
  std::mutex mutex;
};

/// Fills a live catalog of some of the source's tensors. The caller holds the source's mutex.
void fill_from(const Catalog& source, Catalog& target, const ProgressFn& progress);
/// "'source' lacks 'name'", with any reason that is known, or with `searches` a name like it.
std::string describe_absent(const Path& source, const Catalog& catalog, const std::string& name,
                            bool searches = true);

}  // namespace restride::checkpoint
