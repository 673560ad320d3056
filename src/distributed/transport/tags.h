#pragma once

// The tags on which a group receives from other hosts. MPI promises only 32,768, so those of groups
// that are gone come back, oldest first. Each message also names its group, so one that an earlier
// owner never received is dropped.

#include <atomic>
#include <cstdint>

namespace restride::distributed {

/// Two consecutive tags, from 2 up.
class TagPair {
 public:
  TagPair();
  ~TagPair();
  TagPair(const TagPair&) = delete;
  TagPair& operator=(const TagPair&) = delete;

  int64_t first() const { return first_; }
  /// For good. A receive that was dropped unfinished could take the next owner's message.
  void retire() { is_retired_ = true; }

 private:
  int64_t first_;
  std::atomic<bool> is_retired_{false};
};

}  // namespace restride::distributed
