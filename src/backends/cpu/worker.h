#pragma once

// A thread's scratch memory and pending stores.

#include <array>
#include <vector>

#include "backends/cpu/tiles/gather.h"
#include "backends/cpu/tiles/line_writer.h"
#include "backends/cpu/tiles/packing.h"

namespace restride::cpu {

/// Which of a LineWriter's slots a tile uses.
struct Slots {
  size_t first;
  size_t per_target;
};

/// What one thread carries from tile to tile while it works on a program.
class Worker {
 public:
  /// `scratch_bytes` is the most that any tile needs.
  Worker(const Kernels& kernels, int64_t scratch_bytes);
  /// Completes the writes, also on the way out of an exception, so that none is left for the next
  /// program to do into memory that is gone by then.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// For the current tile. A spare line lies on each side of it.
  std::byte* scratch() const { return scratch_[0]; }
  PrefetchPipeline& pipeline() { return pipeline_; }

  /// Starts the list of lines to fetch during the current tile.
  void begin_fetches() {
    memory_->fetches.clear();
    pipeline_.fetches = {};
  }
  void fetch(const std::byte* address, std::span<const int64_t> offsets) {
    add({reinterpret_cast<int64_t>(address), offsets.data(), std::ssize(offsets)});
  }
  /// The current tile's packed source, which is made now unless it was asked for ahead.
  SourceCursor packed(const Packing& packing, SourceCursor source);
  /// After that, adds the packing of the next tile's source to the list.
  void pack_next(const Packing& packing, SourceCursor source);

  /// Has the current scratch stored, past the cache, to each target while the next tile is worked
  /// on.
  void store_later_nt(std::span<std::byte* const> targets, const Runs& runs, bool keeps_alignment,
                      Slots slots);
  struct Run {
    std::byte* target;
    /// In the current scratch.
    const std::byte* from;
    int64_t bytes;
  };
  /// The same for targets that get different bytes.
  void store_later_nt(std::span<const Run> runs);
  /// Says that a kernel made non-temporal stores by itself.
  void require_fence() { needs_fence_ = true; }

 private:
  struct Memory {
    std::vector<std::byte> scratch;
    std::array<std::vector<std::byte>, 2> packed;
    std::vector<LineFetch> fetches;
    LineWriter writer;
    Runs run{.step = {}, .origins = {{}}};
  };

  struct Packed {
    const Packing* packing = nullptr;
    const std::byte* source = nullptr;

    bool operator==(const Packed&) const = default;
  };

  void add(LineFetch fetch) {
    memory_->fetches.push_back(fetch);
    pipeline_.fetches = {memory_->fetches, pipeline_.fetches.total_lines + fetch.lines};
  }

  const Kernels& kernels_;
  Memory* memory_;  // the thread's, kept between programs
  size_t current_packed_ = 0;
  Packed next_packed_;  // in the other buffer
  std::array<std::byte*, 2> scratch_{};
  PrefetchPipeline pipeline_;
  bool needs_fence_ = false;
};

}  // namespace restride::cpu
