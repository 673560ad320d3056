#include "distributed/transport/waiting.h"

#include <fmt/ranges.h>
#include <hwy/cache_control.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "core/check.h"
#include "runtime/device/interrupt.h"

namespace restride::distributed {

bool Backoff::spin() {
  constexpr int kPauses = 100;
  // Waking takes up to 100 us in a virtual machine, and would delay every later step of a call.
  constexpr Seconds kPolling{1e-3};
  if (spins_ < kPauses) {
    ++spins_;
    hwy::Pause();
    return true;
  }
  if (waited() > kPolling) return false;
  sched_yield();
  return true;
}

Seconds Backoff::waited() {
  const auto now = std::chrono::steady_clock::now();
  if (start_ == decltype(start_)()) start_ = now;
  return now - start_;
}

bool Backoff::has_run_out() {
  runtime::check_while_waiting();
  return waited() > timeout_;
}

void Sleepers::sleep(std::atomic<uint32_t>& word, uint32_t seen, Seconds most) {
  const timespec limit{0, std::chrono::duration_cast<std::chrono::nanoseconds>(most).count()};
  ++count_;
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &limit, nullptr, 0);
  --count_;
}

void Sleepers::wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void check_timeout(std::string_view op, Seconds timeout) {
  RESTRIDE_CHECK(timeout.count() > 0, "{}: the timeout is {} s; it must be positive", op,
                 timeout.count());
}

std::string name_ranks(std::span<const int> ranks) {
  constexpr size_t kMost = 8;
  const size_t shown = std::min(ranks.size(), kMost);
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s",
                     fmt::join(ranks.first(shown), ", "),
                     shown < ranks.size() ? fmt::format(" and {} more", ranks.size() - shown) : "");
}

}  // namespace restride::distributed
