#pragma once

// A traced function, lowered for one combination of layouts.

#include <memory>
#include <span>
#include <vector>

#include "core/function_ref.h"
#include "ops/traced_state.h"
#include "plan/fusion/lowering.h"
#include "restride/ops/fuse.h"
#include "runtime/exec/plan_cache.h"

namespace restride::ops {

/// Its tensors are numbered: inputs, captured tensors, written inputs again, the values that
/// several results view, results, temporaries.
struct Trace {
  struct Result {
    /// For a view, relative to that tensor's first element.
    Layout layout;
    DType dtype = DType::kFloat32;
    /// The tensor that it views, or -1.
    int viewed = -1;
  };
  struct Pass {
    plan::Plan plan;
    /// The tensors that are the plan's buffers: first those it writes.
    std::vector<int> tensors;
    size_t num_outputs = 0;
    /// Passes with equal plans mostly have the same, and so share a program.
    int64_t id = 0;
  };

  int64_t size_bytes() const;

  std::vector<Tensor> captured;
  /// The inputs that the function writes to.
  std::vector<int> written;
  /// Of the inputs and captured tensors. A write does not show in another tensor that is used
  /// afterwards, so those must not share memory.
  std::vector<TensorUse> uses;
  std::vector<Result> shared;
  std::vector<Result> results;
  std::vector<plan::Temporary> temporaries;
  std::vector<Pass> passes;
  int64_t inner_extent = 0;
  int64_t bytes_written = 0;
};

/// `out` is empty, or has a tensor for each result.
struct TraceCall {
  std::string_view op;
  std::span<const Tensor> inputs;
  std::span<const Tensor> out{};
};

using TraceFunction = FunctionRef<std::vector<Argument>(const std::vector<Traced>& inputs)>;

/// It serves the calls whose tensors have the same device, dtypes, shapes and strides.
Trace make_trace(const TraceCall& call, TraceFunction function);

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
                               FunctionRef<Tensor(const Layout& layout, DType dtype)> allocate);

}  // namespace restride::ops
