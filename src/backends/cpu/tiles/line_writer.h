#pragma once

// Writes tiles to the destination in whole cache lines, as non-temporal stores need.

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cpu/kernels/kernels.h"

namespace restride::cpu {

/// Turns a tile's runs into whole cache lines for the pipeline. A run that ends inside a line
/// leaves that end in a slot until the tile that continues it comes by, since a partly written line
/// has to be read from memory first, and then costs several times as much as one stored past the
/// cache.
class LineWriter {
 public:
  /// Forgets the queued lines, which have been stored. Held ends stay. The tile's slots are below
  /// `num_slots`.
  void begin_tile(size_t num_slots);

  /// `runs` lead from `scratch`, and are two lines or longer. Tiles that continue each other pass
  /// the same `first_slot`.
  void queue(std::byte* target, const std::byte* scratch, const Runs& runs, size_t first_slot);

  /// The same for runs that begin and end on a line's boundary.
  void queue_whole_lines(std::byte* target, const std::byte* scratch, const Runs& runs);

  LineQueue<LineRun> queued() { return {std::span(runs_).first(num_runs_), queued_lines_}; }

  /// Stores the ends that found no continuation.
  void flush();

 private:
  /// Makes room for more runs and returns the first.
  LineRun* add_runs(size_t count);
  static void store_end(std::byte* end, const std::byte* carry);

  struct alignas(kLineBytes) Line {
    std::array<std::byte, kLineBytes> bytes;
  };

  std::vector<LineRun> runs_;
  size_t num_runs_ = 0;
  int64_t queued_lines_ = 0;
  /// For each slot, where its run ended (null if it holds nothing) and the line that it ended in.
  std::vector<std::byte*> ends_;
  std::vector<Line> carries_;
  size_t slots_in_use_ = 0;
};

}  // namespace restride::cpu
