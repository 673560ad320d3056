#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/formula_steps.h"
#include "backends/cpu/gather.h"
#include "plan/sweep.h"

namespace restride::cpu {

/// Evaluates one part of a sweep over one tile, in blocks of rows that stay in the L1 cache.
/// Sources with consecutive rows are read where they are, and the others are gathered first.
class FormulaTile {
 public:
  struct Shape {
    /// The part's share of the tile.
    Dims shape;
    DType dtype = DType::kFloat32;
    /// Of the result, which has consecutive rows.
    Dims strides_bytes;
    /// Scratch memory from here on is free.
    int64_t scratch_offset = 0;
  };

  FormulaTile(const Sweep::Part& part, const Shape& result, const Kernels& kernels, bool search);

  /// `result` may be exactly one of the sources.
  void run(std::byte* result, std::byte* scratch, std::span<const SourceCursor> sources,
           Pump& pump) const;

  size_t num_sources() const { return gathers_.size(); }
  int64_t scratch_end() const { return scratch_end_; }
  /// How far run() advances the pump.
  int64_t work_bytes() const { return work_bytes_; }
  std::string describe() const;
  int64_t size_bytes() const;

 private:
  struct Staged {
    Gather gather;
    int64_t offset;
  };
  struct Block {
    int64_t rows;
    int64_t columns;
  };

  void plan_blocks(Move move);
  void run_block(Block block, const Rows* operands, std::byte* registers, Pump& pump) const;

  const Kernels* kernels_;
  FormulaSteps steps_;
  std::vector<std::vector<std::byte>> constants_;  // a row of each
  std::vector<std::optional<Staged>> gathers_;     // by source
  /// Rows too short for a vector are computed as one dense array at `dense_offset_`, then spread.
  std::optional<Runs> spread_;
  int64_t dense_offset_ = 0;
  std::vector<Block> blocks_;
  std::vector<int64_t> block_offsets_;  // for each block: of the result, then of each source
  std::vector<int64_t> pitches_;        // likewise
  int64_t register_bytes_ = 0;
  int64_t registers_offset_ = 0;
  int64_t scratch_end_ = 0;
  int64_t work_bytes_ = 0;
};

}  // namespace restride::cpu
