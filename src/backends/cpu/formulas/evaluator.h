#pragma once

// Runs the moves that cast or reduce.

#include <span>
#include <vector>

#include "backends/cpu/kernels/kernels.h"
#include "plan/move/move.h"

namespace restride::cpu {

struct CastCall {
  CastFn run;
  DType to;
};

std::vector<CastCall> plan_casts(DType from, DType to, const Kernels& kernels);

/// Computes a cast or a reduction over dense arrays, in chunks that stay in the L1 cache.
class Evaluator {
 public:
  /// With `fetches_ahead`, for a caller whose pipeline is idle, a sum reads all its sources at
  /// once.
  Evaluator(const plan::Expr& expr, DType from, DType to, const Kernels& kernels,
            bool fetches_ahead = false);

  /// `out` may be exactly one of the sources. Advances the pipeline by the bytes it reads.
  void run(std::byte* out, std::span<const std::byte* const> sources, int64_t count,
           PrefetchPipeline& pipeline) const;

 private:
  struct Workspace;

  const std::byte* term(std::byte* spare, const std::byte* source, int64_t count) const;
  const std::byte* reduce(std::byte* out, std::span<const std::byte* const> sources, int64_t offset,
                          int64_t count, Workspace& workspace, PrefetchPipeline& pipeline) const;

  int64_t from_bytes_;
  int64_t to_bytes_;
  int64_t parts_;  // 2 for complex sources, which reduce as reals
  int64_t divisor_;
  double factor_;
  CastFn widen_ = nullptr;  // a minifloat to the accumulator
  bool combine_widens_ = false;
  CombineFn combine_ = nullptr;
  SumFn sum_ = nullptr;
  DivideFn divide_ = nullptr;
  MultiplyFn multiply_ = nullptr;
  std::vector<CastCall> casts_;  // from the source or the accumulator to the result
};

}  // namespace restride::cpu
