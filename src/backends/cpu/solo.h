#pragma once

// The CPU's team for tasks (see tasks/team.h): a single thread.

#include <atomic>

#include "backends/cpu/kernels/kernels.h"
#include "core/numbers/number_cast.h"
#include "tasks/team.h"

namespace restride::cpu {

struct OneLane {
  using Half = Float16;
  using BFloat = BFloat16;
  static constexpr int kSize = 1;
  static constexpr bool kHasFastSubnormals = false;
  static constexpr int lane = 0;  // NOLINT(readability-identifier-naming): a variable on GPUs

  const Kernels* kernels;
  /// Long runs are written past the cache.
  bool is_non_temporal;

  void sync() const {}
  static int64_t add(int64_t* address, int64_t amount) {  // NOLINT(*-non-const-parameter)
    return std::atomic_ref(*address).fetch_add(amount, std::memory_order_relaxed);
  }
  /// The pool orders its threads' writes before the caller's reads.
  static void fence() {}

  void copy(uint8_t* to, const uint8_t* from, int64_t bytes) const;
  /// `to` is aligned to the pattern's period.
  void fill(uint8_t* to, const tasks::Words<16>& pattern, int64_t bytes) const;
  void fill_rising(tasks::Ints out, tasks::Range run, int64_t first) const {
    kernels->count_up(out.address(run.begin), run.size(), first, out.is_wide);
  }
  /// The index may be out of bounds.
  template <class T>
  static void expect_write(T* array, uint64_t index) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(array) + index * sizeof(T);
    __builtin_prefetch(reinterpret_cast<void*>(address), 1);  // NOLINT(performance-no-int-to-ptr)
  }
};

/// A thread that takes whole items of a task.
struct Solo : tasks::Team<OneLane> {};

}  // namespace restride::cpu
