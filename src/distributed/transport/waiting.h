#pragma once

// How a rank waits for others: it spins, then sleeps, and gives up at the timeout.

#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <string>

#include "restride/distributed/group.h"

namespace restride::distributed {

/// How long a waiting thread sleeps before it looks for faults and Ctrl-C.
inline constexpr Seconds kPollPeriod{0.05};

/// One wait. It reads the clock only if the wait lasts.
class Backoff {
 public:
  explicit Backoff(Seconds timeout) : timeout_(timeout) {}

  /// Passes a moment, and says whether polling is still better than sleeping. After a few
  /// microseconds it yields, so that ranks which share a core get to run.
  bool spin();
  /// Throws for Ctrl-C, so call it with no lock.
  bool has_run_out();
  Seconds waited();

 private:
  Seconds timeout_;
  int spins_ = 0;
  std::chrono::steady_clock::time_point start_{};
};

/// The threads, of any process, that sleep on some words in shared memory.
class Sleepers {
 public:
  /// Returns when woken, at a signal, after `most`, or at once if `word` is not `seen`.
  void sleep(std::atomic<uint32_t>& word, uint32_t seen, Seconds most = kPollPeriod);
  /// After a sequentially consistent change of `word`.
  void wake(std::atomic<uint32_t>& word) {
    if (count_.load() > 0) wake_all(word);
  }

 private:
  static void wake_all(std::atomic<uint32_t>& word);

  std::atomic<uint32_t> count_;
};

void check_timeout(std::string_view op, Seconds timeout);

/// "rank 3", or "ranks 0, 2, 5". A long list is cut.
std::string name_ranks(std::span<const int> ranks);

}  // namespace restride::distributed
