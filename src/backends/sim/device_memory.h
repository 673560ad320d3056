#pragma once

// Simulated device memory. A lease is one allocation's use of a block; stale bytes are poisoned.

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>

namespace restride::sim {

/// Fills with 0xFF: NaN in the usual float types, and -1. A huge block gets only a sample.
void poison(std::span<std::byte> bytes);

class Lease;

/// The leases that work has begun to use, which are disjoint unless the program has a race.
struct LeasesInUse {
  std::mutex mutex;
  std::map<std::byte*, Lease*> by_address;
};

/// One tensor's time in a block of device memory. Its storage and its pending tasks share it, and
/// it poisons the block when the last lets go. Poisoning at the free itself would spoil a correct
/// program, which may wait for another stream only before it reuses the block.
class Lease {
 public:
  /// `memory` keeps the block mapped.
  Lease(std::shared_ptr<LeasesInUse> in_use, std::shared_ptr<void> memory,
        std::span<std::byte> block, int stream);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  /// Call before work touches the block.
  void begin_use();

  /// Never 0, and never repeated.
  uint64_t id() const { return id_; }
  /// The timeline to which the block belongs.
  int stream() const { return stream_; }

 private:
  std::shared_ptr<LeasesInUse> in_use_;
  std::shared_ptr<void> memory_;
  std::span<std::byte> block_;
  int stream_;
  uint64_t id_;
  bool has_begun_ = false;
  bool poisons_ = false;
};

}  // namespace restride::sim
