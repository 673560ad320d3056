#pragma once

// The layout of the memory that the ranks of one host share.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/system/descriptor.h"
#include "distributed/transport/waiting.h"

namespace restride::distributed {

/// The most that a Transport takes at a time.
inline constexpr int64_t kMaxMessageBytes = 2 * kMiB;

/// What a rank says in each round of an exchange.
struct Digest {
  enum Flag : uint8_t {
    kNone = 0,
    kHasMore = 1,
    kRefuses = 2,
    kOffersAddresses = 4,
    kHoldsBack = 8,
    kOffersHeap = 16,
  };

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
  static constexpr int32_t kVersion = 5;
  static constexpr int kFragments = 4;

  enum class State : uint8_t { kPresent, kClosed, kAbandoned, kLostPeer, kTimedOut };

  /// What a member that is blocked says of itself, for finding deadlocks.
  struct Stall {
    /// It changes whenever anything moves in the process.
    std::atomic<uint64_t> progress;
    /// How often the process has found itself with nothing to do.
    std::atomic<uint64_t> idle_polls;
    std::atomic<bool> is_deadlocked;
    /// Its calls in words, ended by a 0. Written before `progress`.
    std::array<char, 2000> text;
  };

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
  /// Only its member writes it. A round's data is in the slot of the same parity.
  struct alignas(128) SequenceFlag {
    std::atomic<uint32_t> round;
    Digest digest;
  };
  /// Counts the fragments of messages from one member to another.
  struct Ring {
    alignas(128) std::atomic<uint64_t> written;
    alignas(128) std::atomic<uint64_t> taken;
  };

  /// The bundles to and from one other host.
  struct alignas(128) Port {
    std::atomic<int64_t> outgoing_bytes;
    std::atomic<bool> is_expected;
    uint32_t received_in;  // a round
  };

  struct Sizes {
    int members;
    int64_t slot_bytes;
    int64_t fragment_bytes;
    /// None if the group has only this one.
    int hosts;
  };

  static Descriptor create(const Sizes& sizes);
  /// Maps `file` and signs in as member `own`.
  Segment(Descriptor file, const Sizes& sizes, int own);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  const Descriptor& file() const { return file_; }
  const Sizes& sizes() const { return sizes_; }
  Sleepers& on_flags() const { return *reinterpret_cast<Sleepers*>(base_); }
  Member& member(int i) const { return reinterpret_cast<Member*>(base_ + at_.members)[i]; }
  SequenceFlag& flag(int i, uint32_t round) const {
    return reinterpret_cast<SequenceFlag*>(base_ + at_.flags)[2 * i + round % 2];
  }
  Stall& stall(int i) const { return reinterpret_cast<Stall*>(base_ + at_.stalls)[i]; }
  std::byte* slot(int i, uint32_t round) const {
    return base_ + at_.slots + (2 * i + round % 2) * sizes_.slot_bytes;
  }
  Ring& ring(int from, int to) const {
    return reinterpret_cast<Ring*>(base_ + at_.rings)[from * sizes_.members + to];
  }
  std::byte* fragment(int from, int to, uint64_t number) const;
  /// Whole pages, with two StreamFlags for each ordered pair of members.
  std::span<std::byte> stream_flags() const { return {base_ + at_.stream_flags, base_ + at_.end}; }
  Port& port(int host) const { return reinterpret_cast<Port*>(base_ + at_.ports)[host]; }
  std::byte* outgoing_bundle(int host) const {
    return base_ + at_.bundles + 2 * kMaxMessageBytes * host;
  }
  std::byte* incoming_bundle(int host) const { return outgoing_bundle(host) + kMaxMessageBytes; }

  /// Whether its process still runs, or is stopped.
  bool is_alive(int i) const;
  /// Whether this process may read that member's own memory, by the pid that it gave.
  bool can_read(int i) const;
  /// False if the member is gone, or has freed that memory.
  bool read(int i, uint64_t address, std::byte* to, int64_t size_bytes) const;

 private:
  struct Offsets {
    explicit Offsets(const Sizes& sizes);
    int64_t members, flags, ports, rings, slots, fragments, bundles, stalls, stream_flags, end;
  };

  Descriptor file_;
  Sizes sizes_;
  Offsets at_;
  std::byte* base_;
};

}  // namespace restride::distributed
