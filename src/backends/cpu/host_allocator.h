#pragma once

// The allocator of host tensors, pinned or not.

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>

#include "core/system/fork_safe_mutex.h"
#include "runtime/memory/storage.h"

namespace restride::cpu {

/// Where a HostAllocator's blocks come from.
struct HostPages {
  /// Smaller blocks come from malloc.
  int64_t least_bytes;
  /// Null if there is no memory left.
  std::function<std::byte*(int64_t size_bytes)> map;
  std::function<void(std::byte* data, int64_t size_bytes)> unmap;

  /// Ordinary memory, on huge pages.
  static HostPages pageable();
};

/// Keeps freed blocks for reuse, because faulting fresh pages in costs several times as much as the
/// copy that fills them. Thread-safe. Its storages keep it alive.
class HostAllocator : public std::enable_shared_from_this<HostAllocator> {
 public:
  explicit HostAllocator(int64_t max_cached_bytes, HostPages pages = HostPages::pageable())
      : max_cached_bytes_(max_cached_bytes), pages_(std::move(pages)) {}
  ~HostAllocator() { empty_cache(); }
  HostAllocator(const HostAllocator&) = delete;
  HostAllocator& operator=(const HostAllocator&) = delete;

  std::shared_ptr<runtime::Storage> allocate(int64_t size_bytes);
  void empty_cache() { shrink_to(0); }
  int64_t cached_bytes();

 private:
  struct Block {
    std::byte* data;
    int64_t size_bytes;
  };
  struct MappedStorage;

  Block take(int64_t size_bytes);
  void give_back(Block block);
  void shrink_to(int64_t size_bytes);

  int64_t max_cached_bytes_;
  HostPages pages_;
  ForkSafeMutex mutex_;
  int64_t cached_bytes_ = 0;
  std::list<Block> by_age_;  // oldest first
  std::multimap<int64_t, std::list<Block>::iterator> by_size_;
};

}  // namespace restride::cpu
