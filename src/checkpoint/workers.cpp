#include "checkpoint/workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <numeric>

#include "core/arithmetic.h"
#include "core/check.h"
#include "restride/runtime/process.h"
#include "runtime/device/thread_pool.h"

namespace restride::checkpoint {

WorkBudget WorkBudget::within(int64_t max_memory_bytes) {
  // As read, as rearranged, as mapped for writing, and one to spare for the kernels.
  constexpr int64_t kCopies = 4;
  // Small enough for the copies to stay in cache, large enough to hide the system calls.
  constexpr int64_t kBestSlab = kMiB;
  constexpr int64_t kSmallestSlab = 128 * kKiB;
  RESTRIDE_CHECK(max_memory_bytes >= kMiB,
                 "--max-memory of {} bytes is too small; give at least 1MiB", max_memory_bytes);
  const int64_t threads = std::min(get_num_threads(), max_memory_bytes / (kCopies * kSmallestSlab));
  const int64_t slab_bytes = std::min(kBestSlab, max_memory_bytes / (kCopies * threads));
  return {threads, slab_bytes, max_memory_bytes - kCopies * threads * slab_bytes};
}

void run_slabs(std::span<const int64_t> slabs, int64_t threads, int64_t total_bytes,
               const ProgressFn& progress, FunctionRef<int64_t(int64_t, size_t, int64_t)> work) {
  std::vector<int64_t> starts(slabs.size() + 1);
  std::inclusive_scan(slabs.begin(), slabs.end(), starts.begin() + 1);
  // Turns alternate between distant stretches of the checkpoint, so that threads seldom want the
  // same file at once and each stretch is still read in order. Each starts at another point, since
  // stretches may be layers that all look alike.
  const int64_t stretch = ceil_div(starts.back(), threads);
  std::atomic<int64_t> next_turn = 0;
  std::atomic<int64_t> done_bytes = 0;
  auto next_report = std::chrono::steady_clock::now();
  runtime::run_on_pool(threads, [&](int64_t worker) {
    try {
      for (int64_t turn = 0; (turn = next_turn++) < stretch * threads;) {
        if (worker == 0 && progress && std::chrono::steady_clock::now() >= next_report) {
          progress(done_bytes, total_bytes);
          next_report = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
        }
        const int64_t lane = turn % threads;
        const int64_t slab =
            lane * stretch + (turn / threads + lane * (ceil_div(stretch, threads) | 1)) % stretch;
        if (slab >= starts.back()) continue;
        const auto tensor =
            static_cast<size_t>(std::ranges::upper_bound(starts, slab) - starts.begin() - 1);
        done_bytes += work(worker, tensor, slab - starts[tensor]);
      }
    } catch (...) {
      next_turn = stretch * threads;
      throw;
    }
  });
  if (progress) progress(done_bytes, total_bytes);
}

}  // namespace restride::checkpoint
