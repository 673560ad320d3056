#pragma once

// Overlaps a tile's shuffling with fetching the next tile and writing out the one before.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

namespace restride::cpu {

inline constexpr int64_t kLineBytes = 64;

inline int64_t offset_in_line(const std::byte* address) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % kLineBytes);
}

/// Cache lines to fetch, by their offsets from an address.
struct LineFetch {
  /// A line is prefetched this many before it is copied, so `offsets` has as many more.
  static constexpr int64_t kCopyLead = 48;

  int64_t address = 0;
  const int64_t* offsets = nullptr;
  int64_t lines = 0;
  /// If set, a line's worth from each offset is copied here, one after another.
  std::byte* copy = nullptr;

  void skip(int64_t count) {
    offsets += count;
    lines -= count;
    if (copy != nullptr) copy += count * kLineBytes;
  }
};

/// Whole cache lines of a destination, and where their bytes are. A line's worth before those
/// bytes, and after them, can be read too.
struct LineRun {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  int64_t lines = 0;
  /// If set, it gets the line's worth after the last line, for the run that continues this one.
  std::byte* carry = nullptr;
  /// Where the run's own bytes begin, from `to`. If later, the first line starts with those that
  /// `carry` holds. If earlier, those before the line are stored through the cache.
  int64_t start = 0;

  void skip(int64_t count) {
    *this = {to + count * kLineBytes, from + count * kLineBytes, lines - count, carry};
  }
};

/// Lines that are worked off a few at a time. The items are consumed in place.
template <class Item>
struct LineQueue {
  std::span<Item> items{};
  int64_t total_lines = 0;
  int64_t per_stroke = 0;
  int64_t due = 0;
};

/// Keeps memory busy in both directions while a kernel shuffles a tile in the cache: at the
/// kernel's pace, it prefetches the next tile and stores the one before past the cache.
struct PrefetchPipeline {
  /// Fewer cost more in calls; with more, the processor drops prefetches and stalls on stores.
  static constexpr int64_t kStrokeLines = 24;

  /// Kernels call this as they go.
  [[gnu::always_inline]] void advance(int64_t bytes) {
    for (credit += bytes; credit >= 0; credit -= stroke_bytes) stroke(*this);
  }

  /// Spreads what is queued over `work_bytes` of calls to advance().
  void start(int64_t work_bytes) {
    const int64_t lines = fetches.total_lines + writes.total_lines;
    credit = lines > 0 ? -1 : kIdle;
    if (lines == 0) return;
    const int64_t strokes = lines / kStrokeLines + 1;
    stroke_bytes = work_bytes / strokes + 1;
    fetches.per_stroke = (fetches.total_lines + strokes - 1) / strokes;
    writes.per_stroke = (writes.total_lines + strokes - 1) / strokes;
  }

  /// Does whatever is still queued.
  void finish() {
    fetches.due = fetches.total_lines;
    writes.due = writes.total_lines;
    if (!fetches.items.empty() || !writes.items.empty()) stroke(*this);
    fetches = {};
    writes = {};
  }

  static constexpr int64_t kIdle = std::numeric_limits<int64_t>::min();

  void (*stroke)(PrefetchPipeline&) = nullptr;
  int64_t stroke_bytes = 1;
  int64_t credit = kIdle;
  LineQueue<LineFetch> fetches{};
  LineQueue<LineRun> writes{};
};

}  // namespace restride::cpu
