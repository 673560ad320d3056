#pragma once

// One loop of a NestJob: a formula over a box, in blocks that stay in the L1 cache.

#include <optional>
#include <vector>

#include "backends/cpu/formulas/kernel_calls.h"
#include "restride/core/dims.h"

namespace restride::cpu {

class BlockLoop {
 public:
  struct Operand {
    /// Among the addresses that `run` is given.
    int number = 0;
    int64_t element_bytes = 0;
    Dims strides_bytes;
  };
  struct Sink {
    int value = 0;
    Operand place;
    /// If set, the value is combined with what the place has, and its strides are 0 along what is
    /// reduced.
    std::optional<Pointwise> op{};
  };

  /// Vectors run along `column_dim`.
  BlockLoop(const plan::Formula& formula, std::span<const Operand> sources,
            std::span<const Sink> sinks, const Dims& shape, int column_dim, const Kernels& kernels);

  /// Only the first `count` indices of dimension 0, or all if it has fewer.
  void run(std::byte* const* addresses, int64_t count, std::byte* scratch,
           PrefetchPipeline& pipeline) const;

  int64_t scratch_bytes() const { return scratch_bytes_; }
  /// How far run() advances the pipeline.
  int64_t work() const;
  size_t num_calls() const { return calls_.calls.size(); }
  int64_t size_bytes() const;

 private:
  struct Stream {
    Operand operand;
    int64_t row_step = 0;
    int64_t column_step = 0;
    /// Where its block lies in scratch memory, unless kernels use it in place.
    std::optional<int64_t> staged_at{};
  };

  void run_block(KernelCalls::Block block, const Rows* places, Rows* arrays, std::byte* scratch,
                 PrefetchPipeline& pipeline) const;

  Dims shape_;
  int column_dim_;
  int row_dim_ = -1;
  KernelCalls::Block block_{1, 1};
  /// The results, and then the sources.
  std::vector<Stream> streams_;
  size_t num_results_ = 0;
  KernelCalls calls_;
  int64_t registers_at_ = 0;
  int64_t scratch_bytes_ = 0;
};

}  // namespace restride::cpu
