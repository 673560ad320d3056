#pragma once

// The work for one shape of tile, planned once and run for every tile of that shape.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/formulas/evaluator.h"
#include "backends/cpu/formulas/formula_tile.h"
#include "backends/cpu/options.h"
#include "backends/cpu/tiles/box_lines.h"
#include "backends/cpu/tiles/gather.h"
#include "backends/cpu/worker.h"
#include "plan/move/sweep.h"

namespace restride::cpu {

/// How a whole plan treats memory, decided from its size.
struct Traffic {
  bool is_non_temporal = false;
  bool prefetches = false;
};

/// Where a tile is. `sources` has those of all parts, in order.
struct TilePlace {
  std::span<std::byte* const> targets;
  std::span<const SourceCursor> sources;
};

/// The steps for tiles of one shape: gather the sources into scratch memory, evaluate the
/// expression there, and write the result to each target. Steps that add nothing are left out, so
/// a copy of long runs goes straight from source to target.
class TileProgram {
 public:
  TileProgram(const plan::Sweep& sweep, const Dims& tile, const Options& options, Traffic traffic);

  /// The tile to fetch meanwhile, unless its program is null.
  struct Next {
    const TileProgram* program = nullptr;
    TilePlace place;
  };
  void run(TilePlace place, Next next, Slots slots, Worker& worker) const;

  int64_t scratch_bytes() const { return scratch_bytes_; }
  /// How many runs a tile has in a target.
  int64_t num_runs() const { return std::ssize(write_.origins) * write_.count; }
  std::string describe() const;
  int64_t size_bytes() const;

 private:
  struct Input {
    int source = -1;                 // or -1 for a fill
    std::vector<std::byte> pattern;  // a row of the fill's value
    std::optional<Gather> gather;    // absent where the source is read in place
    int64_t scratch_offset = 0;
  };

  Dims plan_packing(const plan::Sweep& sweep, const Dims& tile, const Dims& strides);
  void plan_copy(const plan::Sweep& sweep, const Dims& tile, bool search, int64_t direct_bytes);
  void plan_expression(const plan::Sweep& sweep, const Dims& tile, bool search);
  void plan_formulas(const plan::Sweep& sweep, const Dims& tile, bool search);
  void plan_prefetches(const plan::Sweep& sweep, const Dims& tile);
  /// Has the worker fetch the tile at `place` while the one at `previous` runs.
  void prefetch(TilePlace place, TilePlace previous, Worker& worker) const;
  static const std::byte* address_of(const Input& input, std::span<const SourceCursor> sources);

  const Kernels* kernels_;
  bool is_non_temporal_;
  bool prefetches_;
  std::optional<Packing> packing_;  // of the only source
  std::vector<Input> inputs_;
  std::optional<Evaluator> evaluator_;
  std::vector<std::pair<int64_t, FormulaTile>> formulas_;  // by offset in the row
  int64_t evaluated_count_ = 0;
  bool evaluates_into_target_ = false;
  Runs write_;  // from scratch offset 0, or from the only input if that is not gathered
  bool keeps_alignment_ = false;  // all runs are whole lines if the first is
  std::vector<std::pair<size_t, BoxLines>>
      source_lines_;               // by source, unless another has its lines
  BoxLines target_lines_;          // if it stores through the cache
  std::vector<int64_t> run_ends_;  // if it stores straight from the source
  int64_t scratch_bytes_ = 0;
  int64_t work_bytes_ = 0;  // how far one run() advances the pipeline
};

}  // namespace restride::cpu
