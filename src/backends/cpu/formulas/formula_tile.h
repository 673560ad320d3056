#pragma once

// Runs the moves that compute a formula.

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/formulas/kernel_calls.h"
#include "backends/cpu/tiles/gather.h"
#include "plan/move/sweep.h"

namespace restride::cpu {

/// Evaluates one part of a sweep over one tile, in blocks of rows that stay in the L1 cache.
/// Sources with consecutive rows are read where they are, and the others are gathered first. So are
/// the values that repeat within the tile, each by a FormulaTile of its own.
class FormulaTile {
 public:
  struct Shape {
    /// The part's share of the tile.
    Dims shape;
    DType dtype = DType::kFloat32;
    Dims strides_bytes;
    /// Scratch memory from here on is free.
    int64_t scratch_offset = 0;
  };

  FormulaTile(const plan::Sweep::Part& part, const Shape& result, const Kernels& kernels,
              bool search);
  FormulaTile(plan::Formula formula, std::span<const plan::Operand> sources, const Shape& result,
              const Kernels& kernels, bool search);

  /// `result` may be exactly one of the sources.
  void run(std::byte* result, std::byte* scratch, std::span<const SourceCursor> sources,
           PrefetchPipeline& pipeline) const;

  size_t num_sources() const { return num_sources_; }
  int64_t scratch_end() const { return scratch_end_; }
  /// How far run() advances the pipeline.
  int64_t work_bytes() const { return work_bytes_; }
  std::string describe() const;
  int64_t size_bytes() const;

 private:
  /// What one of the formula's loads reads.
  struct Input {
    int source = 0;
    std::unique_ptr<const FormulaTile> hoisted;  // in place of the source
    int64_t hoisted_offset = 0;
    int64_t hoisted_bytes = 0;
    std::unique_ptr<const Gather> gather;
    int64_t gathered_offset = 0;
  };
  using Block = KernelCalls::Block;

  int64_t take_scratch(const Dims& shape, DType dtype);
  std::vector<plan::Operand> plan_inputs(plan::Formula& formula,
                                         std::span<const plan::Operand> sources, const Dims& shape,
                                         bool search);
  void plan_staging(plan::Move& move, bool search);
  void plan_blocks(plan::Move move);

  const Kernels* kernels_;
  size_t num_sources_;
  std::vector<Input> inputs_;
  KernelCalls calls_;
  /// Rows too short for a vector are computed as one dense array at `dense_offset_`, then spread.
  std::optional<Runs> spread_;
  int64_t dense_offset_ = 0;
  std::vector<Block> blocks_;
  std::vector<int64_t> block_offsets_;  // for each block: of the result, then of each input
  std::vector<int64_t> pitches_;        // likewise
  int64_t registers_bytes_ = 0;
  int64_t registers_offset_ = 0;
  int64_t next_offset_;  // of scratch memory that lasts for the whole tile
  int64_t scratch_end_;
  int64_t work_bytes_ = 0;
};

}  // namespace restride::cpu
