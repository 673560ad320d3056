#include "checkpoint/stores/registry.h"

#include <cerrno>
#include <mutex>

#include "checkpoint/stores/file.h"
#include "core/system/fork_safe_mutex.h"
#include "core/system/process_wide.h"

namespace restride::checkpoint {
namespace {

constexpr std::string_view kSchemeLetters = "abcdefghijklmnopqrstuvwxyz0123456789+";

struct Stores {
  ForkSafeMutex mutex;
  std::map<std::string, std::shared_ptr<Store>> by_scheme;
};

Stores& stores() {
  return process_wide([] { return Stores(); });
}

thread_local ListingCache* current_listings = nullptr;

Path without_slash(const Path& path) { return path.has_filename() ? path : path.parent_path(); }

/// There is a current cache.
const std::map<std::string, bool>& listing_of(Store& store, const Path& folder) {
  const Path key = without_slash(folder);
  if (!current_listings->folders.contains(key)) {
    std::map<std::string, bool> listing;
    for (const FolderEntry& entry : store.list(key)) {
      // An object's key may be anything, and its name becomes that of a file.
      const bool is_name =
          !is_one_of(entry.name, {"", ".", ".."}) &&
          entry.name.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
      if (is_name) listing[entry.name] |= entry.is_folder;
    }
    current_listings->folders.emplace(key, std::move(listing));
  }
  return current_listings->folders.at(key);
}

}  // namespace

std::unique_ptr<FileWriter> Store::create(const Path& file, int64_t /*size_bytes*/,
                                          int64_t /*memory_bytes*/) {
  bad_file(file.parent_path(), "is in a store that is only read");
}

void Store::remove(const Path& file) { bad_file(file, "is in a store that is only read"); }

void register_store(const std::string& scheme, std::shared_ptr<Store> store) {
  RESTRIDE_CHECK(!scheme.empty() && scheme.find_first_not_of(kSchemeLetters) == std::string::npos,
                 "register_store: the scheme is {}; it must be small letters and digits",
                 quote(scheme));
  const std::scoped_lock lock(stores().mutex);
  stores().by_scheme[scheme].swap(store);
}

std::shared_ptr<Store> store_of(const Path& path) {
  const std::string_view text = path.native();
  const size_t end = text.find_first_not_of(kSchemeLetters);
  if (end == 0 || end == std::string_view::npos || !text.substr(end).starts_with(":/")) return {};
  const std::scoped_lock lock(stores().mutex);
  const auto found = stores().by_scheme.find(std::string(text.substr(0, end)));
  if (!text.substr(end).starts_with("://")) {
    if (found == stores().by_scheme.end()) return {};
    bad_file(path, "has lost a slash, as a URL does in a pathlib.Path; pass it as a string");
  }
  if (found != stores().by_scheme.end()) return found->second;
  std::vector<std::string> known;
  for (const auto& [scheme, store] : stores().by_scheme) known.push_back(scheme + "://");
  bad_file(path, "is a URL that no store serves{}",
           known.empty() ? "" : "; there are stores for " + quote_some(known));
}

std::vector<std::string> stored_names(Store& store, const Path& folder) {
  const ListingCache cache;
  std::vector<std::string> names;
  for (const auto& [name, is_folder] : listing_of(store, folder)) names.push_back(name);
  return names;
}

std::optional<FolderEntry> find_stored(Store& store, const Path& path) {
  const ListingCache cache;
  const std::string name = without_slash(path).filename();
  // The folder above is not listed for this, since it may be vast or forbidden.
  const auto above = current_listings->folders.find(without_slash(path).parent_path());
  if (above != current_listings->folders.end()) {
    const auto found = above->second.find(name);
    if (found == above->second.end()) return std::nullopt;
    return FolderEntry{name, found->second};
  }
  if (!listing_of(store, path).empty()) return FolderEntry{name, true};
  try {
    store.open(path);
    return FolderEntry{name, false};
  } catch (const OSError& error) {
    if (error.code() != ENOENT) throw;
    return std::nullopt;
  }
}

ListingCache::ListingCache() : outer_(current_listings) {
  if (outer_ == nullptr) current_listings = this;
}

ListingCache::~ListingCache() { current_listings = outer_; }

}  // namespace restride::checkpoint
