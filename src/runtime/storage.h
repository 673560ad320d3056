#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "restride/runtime/device.h"

namespace restride {

class Lender;

/// The memory behind tensors. It is released with `owner`.
struct Storage {
  enum class Kind : uint8_t {
    kWrapped,
    kPlain,          // from a backend
    kPinned,         // a user's
    kStaging,        // pinned, and seen only by the executor
    kStreamOrdered,  // from a CachingAllocator, so it may be freed under pending work
    kLent,           // the same, from the lender's allocator
  };

  std::byte* data = nullptr;
  int64_t size_bytes = 0;
  Device device{};
  /// Tells one simulation's memory from the next one's. 0 on the CPU.
  uint64_t runtime_id = 0;
  Kind kind = Kind::kWrapped;
  bool read_only = false;
  /// For kStreamOrdered, the result of Backend::lease.
  std::shared_ptr<void> owner{};
  /// The library on whose streams ops on it run, if not restride. It outlives the storage.
  const Lender* lender = nullptr;
};

}  // namespace restride
