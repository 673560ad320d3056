#pragma once

// The threads, memory budget and progress reports of a transfer or a check.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "core/function_ref.h"
#include "restride/checkpoint/checkpoint.h"

namespace restride::checkpoint {

/// Told the bytes done so far. It runs on the calling thread, and may throw to cancel.
using ProgressFn = std::function<void(int64_t done_bytes, int64_t total_bytes)>;

/// For a job that counts as `size_bytes` of a larger one, after `before_bytes` of that.
ProgressFn part_of(const ProgressFn& whole, int64_t before_bytes, int64_t size_bytes,
                   int64_t total_bytes);

/// How many requests go to a network at once, however few the cores are.
inline constexpr int64_t kNetworkThreads = 16;

/// How a memory limit is spent: each thread works on one slab at a time, and holds a few copies.
struct WorkBudget {
  int64_t threads;
  int64_t slab_bytes;
  /// For tensors whose reads would otherwise be short.
  int64_t large_slab_bytes;
  int64_t spare_bytes;

  static WorkBudget within(int64_t max_memory_bytes);
  int64_t total_bytes() const;
  /// More threads and larger slabs, in half the memory. The rest is spare, for uploads.
  WorkBudget for_network() const;
};

/// One of several processes that divide a list among them.
struct Share {
  int64_t rank = 0;
  int64_t size = 1;

  /// Each has a run of consecutive entries.
  bool has(size_t index, size_t count) const {
    return static_cast<int64_t>(index * size / count) == rank;
  }
};

/// A thread's buffer. It only grows.
class ByteBuffer {
 public:
  std::span<std::byte> first(int64_t size_bytes) {
    if (std::ssize(bytes_) < size_bytes) bytes_ = std::vector<std::byte>(size_bytes);
    return std::span(bytes_).first(size_bytes);
  }

 private:
  std::vector<std::byte> bytes_;
};

struct SlabRun {
  int64_t threads = 1;
  int64_t total_bytes = 0;
  const ProgressFn& progress;
  /// Whether a slab starts only after all those before it have.
  bool in_order = false;
};

/// Runs `slabs[t]` slabs of each tensor t. `work` returns the bytes that a slab stands for. The
/// first exception stops every thread after its current slab.
void run_slabs(std::span<const int64_t> slabs, const SlabRun& run,
               FunctionRef<int64_t(int64_t worker, size_t tensor, int64_t slab)> work);

}  // namespace restride::checkpoint
