#pragma once

// A small cache, for what depends on a launch's addresses.

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>

namespace restride::gpu {

/// The few entries that were used last. A caching allocator makes a loop's addresses recur.
/// Thread-safe.
template <class Entry>
class Recent {
 public:
  /// Null if there is none.
  template <class Matches>
  std::shared_ptr<const Entry> find(const Matches& matches) {
    const std::scoped_lock lock(mutex_);
    const auto found =
        std::ranges::find_if(entries_, [&](const auto& entry) { return matches(*entry); });
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return *found;
  }

  void add(std::shared_ptr<const Entry> entry) {
    const std::scoped_lock lock(mutex_);
    entries_.push_front(std::move(entry));
    if (entries_.size() > kMostKept) entries_.pop_back();
  }

 private:
  static constexpr size_t kMostKept = 8;

  std::mutex mutex_;
  std::list<std::shared_ptr<const Entry>> entries_;  // newest first
};

}  // namespace restride::gpu
