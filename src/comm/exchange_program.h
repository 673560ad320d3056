#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "plan/exchange_steps.h"
#include "runtime/executor.h"

namespace restride {

/// Moves of one step, as a plan whose buffers are windows onto the exchange's. The steps of a long
/// exchange differ only in their windows, and share their plans.
struct Batch {
  struct Window {
    int buffer;
    int64_t offset_bytes;
  };

  std::shared_ptr<const CompiledPlan> compiled;
  std::vector<Window> windows;
};

struct CompiledStep {
  std::vector<Batch> pack;
  /// Unless they are direct, one for each peer, which is the used part of its cell.
  std::vector<Stretch> sends;
  std::vector<Stretch> receives;
  std::vector<Batch> unpack;
  /// `pack` with stores that bypass the cache, if it is large enough for that to matter.
  std::vector<Batch> streamed_pack{};
  int64_t packed_bytes = 0;
};

struct CompiledPhase {
  bool is_shared = false;
  std::vector<int> readers{};
  std::vector<CompiledStep> steps{};
  /// The whole phase as direct stretches, one to a peer, if this rank's tensors allow it and are
  /// large enough.
  std::optional<CompiledStep> single_copy{};
};

struct ProgramOptions {
  int num_tensors = 0;
  int64_t cell_bytes = 0;
  int64_t shared_cell_bytes = 0;
  bool is_direct = false;
  std::optional<int64_t> single_copy_bytes{};
  int64_t least_streamed_bytes = INT64_MAX;
  /// They share a cache.
  int64_t ranks_on_host = 1;
};

/// An exchange ready to run on any tensors with its layouts. It has at least one phase.
struct ExchangeProgram {
  /// One empty step.
  ExchangeProgram() : phases{{.steps = {CompiledStep()}}} {}
  ExchangeProgram(const Exchange& exchange, const ProgramOptions& options, Executor& executor);

  int num_tensors = 0;
  std::vector<CompiledPhase> phases;
  /// The memory that the program itself takes.
  int64_t size_bytes = 0;
};

}  // namespace restride
