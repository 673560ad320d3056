#pragma once

// Memory for tensors that the other ranks of a host read in place, with no copy into a slot.

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "distributed/transport/shm/segment.h"
#include "runtime/memory/storage.h"

namespace restride::distributed {

/// Each member has a stretch of the segment's file, far beyond its end. The file is sparse, so only
/// live allocations take memory.
class SharedHeap {
 public:
  SharedHeap(const Segment& segment, int own);
  ~SharedHeap();
  SharedHeap(const SharedHeap&) = delete;
  SharedHeap& operator=(const SharedHeap&) = delete;

  /// It may outlive the heap. Throws MemoryError. This and the next two are thread-safe.
  std::shared_ptr<runtime::Storage> allocate(int64_t size_bytes);
  bool is_used() const;
  /// Where those bytes are in this member's stretch, if one allocation has them all.
  std::optional<int64_t> offset_of(const std::byte* address, int64_t size_bytes) const;

  /// Bytes of another member's stretch, for reading. They stay until the next call for that member.
  std::byte* map(int member, int64_t offset_bytes, int64_t size_bytes);

 private:
  struct Blocks;

  const Segment& segment_;
  int own_;
  std::shared_ptr<Blocks> blocks_;
  /// By member, the start of its stretch.
  std::vector<std::span<std::byte>> windows_;
};

}  // namespace restride::distributed
