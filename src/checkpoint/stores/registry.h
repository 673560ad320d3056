#pragma once

// Finds the store of a URL.

#include <map>
#include <optional>

#include "restride/checkpoint/store.h"

namespace restride::checkpoint {

/// Null for a local path. Refuses a scheme that has no store.
std::shared_ptr<Store> store_of(const Path& path);

/// Of a path that has a store.
std::vector<std::string> stored_names(Store& store, const Path& folder);
std::optional<FolderEntry> find_stored(Store& store, const Path& path);

/// While it lives, this thread asks a store for each folder only once.
class ListingCache {
 public:
  ListingCache();
  ~ListingCache();
  ListingCache(const ListingCache&) = delete;
  ListingCache& operator=(const ListingCache&) = delete;

  /// For each folder, whether each name in it is a folder.
  std::map<Path, std::map<std::string, bool>> folders;

 private:
  ListingCache* outer_;
};

}  // namespace restride::checkpoint
