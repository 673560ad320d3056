#pragma once

// How to start the CPU backend.

#include <cstdint>
#include <memory>

#include "backends/cpu/kernels/kernels.h"
#include "core/arithmetic.h"
#include "runtime/device/backend.h"

namespace restride::cpu {

/// The CPU backend's tuning. Tests shrink it so that tiny tensors take every path.
struct Options {
  const Kernels* kernels = nullptr;

  /// A plan that writes this much bypasses the cache, which could not keep it anyway.
  int64_t non_temporal_bytes = 8 * kMiB;
  /// From here on the sources are unlikely to be in this core's cache.
  int64_t prefetching_bytes = 1 * kMiB;
  /// Below this, a sweep is done before a transpose or a shuffle could be planned.
  int64_t search_bytes = 2 * kKiB;
  /// The least work, in bytes read and written, that repays waking a thread.
  int64_t grain_bytes = 256 * kKiB;
  /// A step of an exchange that writes no more than this needs neither tiles nor threads.
  int64_t flat_bytes = 4 * kMiB;

  /// The bytes that a tile should have in a row on each side. Memory gives its full speed only to
  /// long reads, but gathers short writes by itself.
  Offsets aligned_runs{.src = 1 * kKiB, .dst = 128};
  /// Where the destination's runs begin inside a cache line, each has work to do at its ends.
  Offsets unaligned_runs{.src = 512, .dst = 1 * kKiB};
  int64_t part_run_bytes = 1 * kKiB;  // of each part of a sweep, on average
  int64_t min_tile_bytes = 16 * kKiB;
  int64_t max_tile_bytes = 64 * kKiB;
  /// Of the rows that go through a reduction's stages together.
  int64_t band_elements = 8 * kKiB;
  /// How many of the destination's runs may wait for their continuation at once.
  int64_t stretch_runs = 2048;
  /// Runs this long are stored straight from the source, partial lines and all.
  int64_t direct_bytes = 1 * kKiB;

  /// The defaults, with this machine's kernels and cache size.
  static Options for_this_host();
};

std::unique_ptr<runtime::Backend> make_backend(const Options& options);
/// With the options for this machine.
std::unique_ptr<runtime::Backend> start_backend();

}  // namespace restride::cpu
