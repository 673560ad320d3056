#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "comm/descriptor.h"
#include "comm/waiting.h"

namespace restride {

/// What a rank says at each step of an exchange.
struct Stamp {
  enum Flag : uint8_t { kNone = 0, kHasMore = 1, kRefuses = 2, kOffersAddresses = 4 };

  /// Equal on all ranks, if they make the same call.
  uint64_t signature = 0;
  /// They add up to zero, if each rank expects what the others send.
  uint64_t balance = 0;
  uint32_t flags = 0;
};

/// The memory that the members of one group on one host share. It has no name, is not charged to
/// /dev/shm, and goes away with the last of them. Its pages start as zeros, which is the initial
/// state of everything in it, and cost nothing until they are used.
class Segment {
 public:
  /// Changed when the layout is, so that different builds refuse each other.
  static constexpr int32_t kVersion = 1;
  static constexpr int kFragments = 4;

  enum class State : uint8_t { kPresent, kClosed, kLostPeer, kTimedOut };

  // Each starts a pair of cache lines, which processors fetch together.
  struct alignas(128) Member {
    std::atomic<State> state;
    /// The rank that it lost or waited for.
    std::atomic<int32_t> culprit;
    int32_t pid;
    /// Random, and stored at `token_address` in the member's own memory.
    uint64_t token;
    uint64_t token_address;
    alignas(128) std::atomic<uint32_t> doorbell;
    Sleepers on_doorbell;
  };
  /// Only its member writes it. A step's data is in the slot of the same parity.
  struct alignas(128) Beat {
    std::atomic<uint32_t> step;
    Stamp stamp;
  };
  /// Counts the fragments of messages from one member to another.
  struct Ring {
    alignas(128) std::atomic<uint64_t> written;
    alignas(128) std::atomic<uint64_t> taken;
  };

  struct Sizes {
    int members;
    int64_t slot_bytes;
    int64_t fragment_bytes;
  };

  static Descriptor create(const Sizes& sizes);
  /// Maps `file` and signs in as member `own`.
  Segment(Descriptor file, const Sizes& sizes, int own);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  const Descriptor& file() const { return file_; }
  const Sizes& sizes() const { return sizes_; }
  Sleepers& on_beats() const { return *reinterpret_cast<Sleepers*>(base_); }
  Member& member(int i) const { return reinterpret_cast<Member*>(base_ + at_.members)[i]; }
  Beat& beat(int i, uint32_t step) const {
    return reinterpret_cast<Beat*>(base_ + at_.beats)[2 * i + step % 2];
  }
  std::byte* slot(int i, uint32_t step) const {
    return base_ + at_.slots + (2 * i + step % 2) * sizes_.slot_bytes;
  }
  Ring& ring(int from, int to) const {
    return reinterpret_cast<Ring*>(base_ + at_.rings)[from * sizes_.members + to];
  }
  std::byte* fragment(int from, int to, uint64_t number) const;

  /// Whether its process still runs, or is stopped.
  bool is_alive(int i) const;
  /// Whether this process may read that member's own memory, by the pid that it gave.
  bool can_read(int i) const;
  /// False if the member is gone, or has freed that memory.
  bool read(int i, uint64_t address, std::byte* to, int64_t size_bytes) const;

 private:
  struct Offsets {
    explicit Offsets(const Sizes& sizes);
    int64_t members, beats, rings, slots, fragments, end;
  };

  Descriptor file_;
  Sizes sizes_;
  Offsets at_;
  std::byte* base_;
};

}  // namespace restride
