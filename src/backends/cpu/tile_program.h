#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/evaluator.h"
#include "backends/cpu/gather.h"
#include "backends/cpu/options.h"
#include "plan/sweep.h"

namespace restride::cpu {

/// How a whole plan treats memory, decided from its size.
struct Traffic {
  bool streams = false;
  bool prefetches = false;
};

/// One source at one tile.
struct SourceCursor {
  const std::byte* address;
  int64_t readable_bytes;
};

/// The steps for tiles of one shape: gather the sources into scratch memory, evaluate the
/// expression there, and write the result to each target. Steps that add nothing are left out, so
/// a copy of long runs goes straight from source to target.
class TileProgram {
 public:
  TileProgram(const Sweep& sweep, const Dims& tile, const Options& options, Traffic traffic);

  /// `sources` has those of all parts, in order.
  void run(std::span<std::byte* const> targets, std::span<const SourceCursor> sources,
           std::byte* scratch, Prefetcher& prefetcher) const;

  /// Appends the addresses worth prefetching for a tile.
  void list_lines(std::span<std::byte* const> targets, std::span<const SourceCursor> sources,
                  std::vector<int64_t>& lines) const;

  int64_t scratch_bytes() const { return scratch_bytes_; }
  /// How far one run() advances the prefetcher.
  int64_t work_bytes() const { return work_bytes_; }
  std::string describe() const;
  int64_t size_bytes() const;

 private:
  struct Input {
    int source = -1;                 // or -1 for a fill
    std::vector<std::byte> pattern;  // a row of the fill's value
    std::optional<Gather> gather;    // absent where the source is read in place
    int64_t scratch_offset = 0;
    std::vector<int64_t> lines;
  };

  void plan_copy(const Sweep& sweep, const Dims& tile, bool search);
  void plan_expression(const Sweep& sweep, const Dims& tile, bool search);
  void plan_prefetches(const Sweep& sweep, const Dims& tile);
  static const std::byte* address_of(const Input& input, std::span<const SourceCursor> sources);

  const Kernels* kernels_;
  bool streams_;
  std::vector<Input> inputs_;
  std::optional<Evaluator> evaluator_;
  int64_t evaluated_count_ = 0;
  bool evaluates_into_target_ = false;
  Runs write_;  // from scratch offset 0, or from the only input if that is not gathered
  std::vector<int64_t> target_lines_;
  bool rows_keep_alignment_ = false;
  int64_t scratch_bytes_ = 0;
  int64_t work_bytes_ = 0;
};

}  // namespace restride::cpu
