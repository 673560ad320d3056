#pragma once

// Between hosts, one leader a host does the talking. In each round the ranks of a host put their
// small and their shared cells into a bundle for each other host, in shared memory, and the leaders
// swap bundles. So a call's messages depend on the hosts, and not on the pairs of ranks.

#include <span>

#include "distributed/transport/peers.h"

namespace restride::distributed {

/// What the digests of one round add up to.
struct Verdict {
  explicit Verdict(const Digest& own) : sum(own), common_flags(own.flags) {}

  void add(const Verdict& other) {
    differs |= other.differs || other.sum.signature != sum.signature;
    sum.balance += other.sum.balance;
    sum.flags |= other.sum.flags;
    common_flags &= other.common_flags;
  }
  bool any(Digest::Flag flag) const { return (sum.flags & flag) != 0; }
  bool agrees() const { return !differs && sum.balance == 0 && !any(Digest::kRefuses); }

  Digest sum;
  uint32_t common_flags;
  bool differs = false;
};

class Relay {
 public:
  /// As the receiver of a cell: all its readers on that host.
  static constexpr int kAllReaders = -1;

  explicit Relay(Peers& peers);

  // Before this rank raises its flag for the round.

  void put(int host, int receiver, std::span<const std::byte> cell);
  void expect(int host);

  /// By the leader, once all flags are up. If `carries_verdict`, it swaps with every host, and else
  /// with those that have or want cells.
  void swap(uint32_t round, const Verdict& own, bool carries_verdict,
            FunctionRef<void(std::vector<NetworkRequest>&)> complete);

  // After that, on every rank.

  void add_verdicts(Verdict& verdict) const;
  /// Sets, by sender, the cells that came for this rank.
  void find_cells(uint32_t round, std::span<std::byte*> cells) const;

 private:
  Peers& peers_;
  const Segment& segment_;
};

}  // namespace restride::distributed
