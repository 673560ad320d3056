#pragma once

// A traced function, lowered for one combination of layouts.

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/function_ref.h"
#include "plan/fusion/lowering.h"
#include "restride/ops/fuse.h"
#include "runtime/exec/plan_cache.h"

namespace restride::ops {

/// Its tensors are numbered: inputs, captured tensors, written inputs again, results, temporaries.
struct Trace {
  struct Result {
    /// For a view, relative to that input's first element.
    Layout layout;
    DType dtype = DType::kFloat32;
    /// The input that it views, or -1.
    int viewed = -1;
  };
  struct Pass {
    plan::Plan plan;
    /// The tensors that are the plan's buffers: first those it writes.
    std::vector<int> tensors;
    size_t num_outputs = 0;
  };

  int64_t size_bytes() const;

  int64_t id = 0;
  std::vector<Tensor> captured;
  /// The inputs that the function writes to.
  std::vector<int> written;
  /// Pairs of a written input and a tensor used afterwards. The write would not show in that one,
  /// so they must not share memory.
  std::vector<std::pair<int, int>> kept_apart;
  std::vector<Result> results;
  std::vector<plan::Temporary> temporaries;
  std::vector<Pass> passes;
  int64_t inner_extent = 0;
  int64_t bytes_written = 0;
  /// The front end's: how the function packed its results.
  int packing = 0;
  /// The front end's too, if it has one: true once the function must be traced again.
  std::function<bool()> is_stale;
};

/// `out` is empty, or has a tensor for each result.
struct TraceCall {
  std::string_view op;
  std::span<const Tensor> inputs;
  std::span<const Tensor> out{};
};

struct TracedResults {
  std::vector<Argument> values;
  int packing = 0;
  std::function<bool()> is_stale{};
};
using TraceFunction = FunctionRef<TracedResults(const std::vector<Traced>& inputs)>;

/// Holds the latest 256 traces at most. Thread-safe.
class TraceCache {
 public:
  TraceCache();

  /// `key` holds whatever else `function` depends on. No lock is held while that runs.
  std::shared_ptr<const Trace> get(runtime::PlanKey& key, const TraceCall& call,
                                   TraceFunction function);

 private:
  runtime::LruCache<Trace> traces_;
};

std::vector<Tensor> run_trace(const Trace& trace, const TraceCall& call);
Explanation explain_trace(const Trace& trace, const TraceCall& call);

/// Every tensor of a call, by number. `allocate` gives those that are new.
std::vector<Tensor> tensors_of(const Trace& trace, const TraceCall& call,
                               FunctionRef<Tensor(const Dims& shape, DType dtype)> allocate);

}  // namespace restride::ops
