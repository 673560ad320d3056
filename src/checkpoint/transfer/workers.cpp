#include "checkpoint/transfer/workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <numeric>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/system/host.h"
#include "restride/runtime/process.h"
#include "runtime/device/thread_pool.h"

namespace restride::checkpoint {
namespace {

/// As read, as rearranged, as mapped for writing, and one to spare for the kernels.
constexpr int64_t kCopies = 4;
/// Small enough for the copies to stay in cache, large enough to hide the system calls.
constexpr int64_t kBestSlab = kMiB;
constexpr int64_t kSmallestSlab = 128 * kKiB;
constexpr int64_t kLargestSlab = 16 * kMiB;

int64_t threads_for_files() {
  // torchrun gives each rank one OpenMP thread, which is meant for arithmetic.
  const bool is_torchruns = settings().ranks_variable == "LOCAL_WORLD_SIZE" &&
                            settings().num_threads == 1 && get_num_threads() == 1;
  return is_torchruns ? std::max<int64_t>(cpus_of_rank(settings()), 1) : get_num_threads();
}

}  // namespace

ProgressFn part_of(const ProgressFn& whole, int64_t before_bytes, int64_t size_bytes,
                   int64_t total_bytes) {
  return [=](int64_t done, int64_t of) {
    const double fraction = of > 0 ? static_cast<double>(done) / static_cast<double>(of) : 0;
    const auto own_bytes = static_cast<int64_t>(fraction * static_cast<double>(size_bytes));
    if (whole) whole(before_bytes + own_bytes, total_bytes);
  };
}

WorkBudget WorkBudget::within(int64_t max_memory_bytes) {
  RESTRIDE_CHECK(max_memory_bytes >= kMiB,
                 "--max-memory of {} bytes is too small; give at least 1MiB", max_memory_bytes);
  const int64_t threads =
      std::min(threads_for_files(), max_memory_bytes / (kCopies * kSmallestSlab));
  const int64_t most = max_memory_bytes / (kCopies * threads);
  const int64_t slab_bytes = std::min(kBestSlab, most);
  return {threads, slab_bytes, std::min(kLargestSlab, most),
          max_memory_bytes - kCopies * threads * slab_bytes};
}

int64_t WorkBudget::total_bytes() const { return spare_bytes + kCopies * threads * slab_bytes; }

WorkBudget WorkBudget::for_network() const {
  const int64_t half = total_bytes() / 2;
  const int64_t count = std::min(kNetworkThreads, half / (kCopies * kSmallestSlab));
  const int64_t slab = std::min(kLargestSlab, half / (kCopies * count));
  return {count, slab, slab, 2 * half - kCopies * count * slab};
}

void run_slabs(std::span<const int64_t> slabs, const SlabRun& run,
               FunctionRef<int64_t(int64_t, size_t, int64_t)> work) {
  std::vector<int64_t> starts(slabs.size() + 1);
  std::inclusive_scan(slabs.begin(), slabs.end(), starts.begin() + 1);
  // Turns alternate between distant stretches of the checkpoint, so that threads seldom want the
  // same file at once and each stretch is still read in order. Each starts at another point, since
  // stretches may be layers that all look alike.
  const int64_t threads = std::clamp<int64_t>(starts.back(), 1, run.threads);
  const int64_t lanes = run.in_order ? 1 : threads;
  const int64_t stretch = ceil_div(starts.back(), lanes);
  std::atomic<int64_t> next_turn = 0;
  std::atomic<int64_t> done_bytes = 0;
  auto next_report = std::chrono::steady_clock::now();
  runtime::run_on_pool(threads, [&](int64_t worker) {
    try {
      while (true) {
        // Before it takes a turn, which others may wait for.
        if (worker == 0 && run.progress && std::chrono::steady_clock::now() >= next_report) {
          run.progress(done_bytes, run.total_bytes);
          next_report = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
        }
        const int64_t turn = next_turn++;
        if (turn >= stretch * lanes) return;
        const int64_t lane = turn % lanes;
        const int64_t slab =
            lane * stretch + (turn / lanes + lane * (ceil_div(stretch, lanes) | 1)) % stretch;
        if (slab >= starts.back()) continue;
        const auto tensor =
            static_cast<size_t>(std::ranges::upper_bound(starts, slab) - starts.begin() - 1);
        done_bytes += work(worker, tensor, slab - starts[tensor]);
      }
    } catch (...) {
      next_turn = stretch * lanes;
      throw;
    }
  });
  if (run.progress) run.progress(done_bytes, run.total_bytes);
}

}  // namespace restride::checkpoint
