#pragma once

// The threads, memory budget and progress reports of a transfer or a check.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "core/function_ref.h"

namespace restride::checkpoint {

/// Told the bytes done so far. It runs on the calling thread, and may throw to cancel.
using ProgressFn = std::function<void(int64_t done_bytes, int64_t total_bytes)>;

inline constexpr int64_t kDefaultMemoryBytes = 256 * kMiB;

/// How a memory limit is spent: each thread works on one slab at a time, and holds a few copies.
struct WorkBudget {
  int64_t threads;
  int64_t slab_bytes;
  int64_t spare_bytes;

  static WorkBudget within(int64_t max_memory_bytes);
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

/// Runs `slabs[t]` slabs of each tensor t. `work` returns the bytes that a slab stands for. The
/// first exception stops every thread after its current slab.
void run_slabs(std::span<const int64_t> slabs, int64_t threads, int64_t total_bytes,
               const ProgressFn& progress,
               FunctionRef<int64_t(int64_t worker, size_t tensor, int64_t slab)> work);

}  // namespace restride::checkpoint
