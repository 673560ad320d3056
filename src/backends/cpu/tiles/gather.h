#pragma once

// Brings a source's part of a tile into scratch memory, in the destination's order.

#include <optional>
#include <string>

#include "backends/cpu/tiles/axes.h"
#include "backends/cpu/tiles/shuffle_plan.h"
#include "backends/cpu/tiles/transpose_plan.h"
#include "core/numbers/element.h"

namespace restride::cpu {

/// One source at one tile.
struct SourceCursor {
  const std::byte* address;
  int64_t readable_bytes;
};

/// Where a gather puts its elements in the thread's scratch memory.
struct ScratchPlace {
  int64_t offset;
  /// Room for a row of elements that nobody reads.
  int64_t spare_offset;
  /// Whether other gathers' elements lie between this one's rows.
  bool shared;
};

/// Brings one tile of one source into scratch memory, in the destination's order, by whichever of
/// runs, transposes and shuffles takes the fewest cycles.
class Gather {
 public:
  /// Planning a transpose or a shuffle costs more than a small move saves, so `search` can be off.
  Gather(const TileMove& move, ScratchPlace place, const Kernels& kernels, bool search);

  /// Loads nothing at or beyond `src + readable_bytes`.
  void run(std::byte* scratch, const std::byte* src, int64_t readable_bytes,
           PrefetchPipeline& pipeline) const;

  /// How far run() advances the pipeline.
  int64_t work_bytes() const { return work_bytes_; }
  std::string describe() const;
  int64_t size_bytes() const;

 private:
  const Kernels* kernels_;
  int64_t offset_;
  int64_t work_bytes_;
  std::optional<TransposePlan> transpose_;
  std::optional<ShufflePlan> shuffle_;
  Runs runs_;  // also for the tiles where a transpose would load beyond the source
};

/// The move as runs. The inner loop takes the shortest steps in the source, if `follow_source`, and
/// else in the destination, among the axes long enough to be worth a loop.
Runs plan_runs(const TileMove& move, bool follow_source);

/// A row to read a fill or a constant from.
std::vector<std::byte> repeat_value(const ElementBytes& value, int64_t element_bytes,
                                    int64_t count);

int64_t size_bytes(const Runs& runs);

}  // namespace restride::cpu
