#pragma once

// The threads that CPU work runs on.

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>

#include "core/box.h"
#include "core/function_ref.h"

namespace restride::runtime {

/// A detached thread, which leaves Ctrl-C and the like to the application's own.
void start_thread(std::function<void()> work);

/// Calls `work(i)` on the calling thread with i = 0, and on up to `threads - 1` of the process's
/// pool with distinct i below `threads`. A worker that wakes after the caller's call has returned
/// does not run, so each call must take whatever work is left. While the pool is busy, which
/// includes nested use, the caller works alone. Rethrows the first exception.
void run_on_pool(int64_t threads, FunctionRef<void(int64_t worker)> work);

/// While it lives, this thread's `run_on_pool` uses the process's OpenMP threads, if it has any.
/// They spin for milliseconds after each of PyTorch's ops, on the cores that our own would need.
class OpenMpScope {
 public:
  OpenMpScope();
  ~OpenMpScope();
  OpenMpScope(const OpenMpScope&) = delete;
  OpenMpScope& operator=(const OpenMpScope&) = delete;

 private:
  bool was_open_;
};

/// Hands one thread its ranges: first from a share of its own, in order, which a repeated call
/// finds in that thread's cache; then from the others' shares.
class RangeSource {
 public:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end = 0;
  };

  RangeSource(std::span<Share> shares, size_t own, int64_t step)
      : shares_(shares), own_(own), step_(step) {}

  /// Empty once everything is taken.
  Interval next();

 private:
  std::span<Share> shares_;
  size_t own_;
  int64_t step_;
  size_t exhausted_ = 0;
};

/// Covers [0, total) on as many threads as can each have `grain`. Each calls `work`, which takes
/// ranges until there are none.
void parallel_for(int64_t total, int64_t grain, FunctionRef<void(RangeSource& ranges)> work);

}  // namespace restride::runtime
