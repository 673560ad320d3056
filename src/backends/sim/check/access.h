#pragma once

// The memory that an operation touches, as the race checker sees it.

#include <memory>
#include <vector>

#include "backends/sim/device_memory.h"
#include "runtime/device/backend.h"

namespace restride::sim {

/// A box that an operation reads or writes.
struct Access {
  /// Of the box's first element.
  int64_t address = 0;
  Layout layout{};
  DType dtype = DType::kUInt8;
  bool writes = false;
  Device device{};
  /// For stream-ordered memory, the Lease's id and stream.
  uint64_t lease_id = 0;
  int lease_stream = -1;
  /// For any other. Once it has expired, the addresses may belong to something else.
  std::weak_ptr<runtime::Storage> storage{};
  bool is_users_pinned = false;

  /// A write of all these bytes.
  static Access over(std::span<const std::byte> bytes, Device device = {}) {
    return {.address = reinterpret_cast<int64_t>(bytes.data()),
            .layout = Layout::contiguous({std::ssize(bytes)}),
            .writes = true,
            .device = device};
  }

  /// The addresses from the lowest byte to the highest.
  Interval span() const;
  bool is_stale() const { return lease_id == 0 && storage.expired(); }
};

/// They share a byte, or it is too hard to tell.
bool overlaps(const Access& a, const Access& b);

/// Null unless the memory is stream-ordered and not empty.
std::shared_ptr<Lease> lease_of(const runtime::Storage& storage);

/// An entry per box that is not empty.
std::vector<Access> accesses_of(const runtime::Launch& launch);
std::vector<Access> accesses_of(const LaunchOptions& options);

}  // namespace restride::sim
