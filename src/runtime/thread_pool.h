#pragma once

#include <cstdint>

#include "core/function_ref.h"

namespace restride {

/// Calls `work(i)` on the calling thread with i = 0, and on up to `threads - 1` of the process's
/// pool with distinct i below `threads`. A worker that wakes after the caller's call has returned
/// does not run, so each call must take whatever work is left. While the pool is busy, which
/// includes nested use, the caller works alone. Rethrows the first exception.
void run_on_pool(int64_t threads, FunctionRef<void(int64_t worker)> work);

/// Covers [0, total) with calls of `work(begin, end)`, on as many threads as can each have `grain`.
void parallel_for(int64_t total, int64_t grain, FunctionRef<void(int64_t begin, int64_t end)> work);

}  // namespace restride
