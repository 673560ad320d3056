#include "restride/ops/fuse.h"

#include "core/check.h"
#include "ops/trace.h"
#include "runtime/device/call_site.h"

namespace restride {

struct Fused::State {
  std::shared_ptr<const ops::Trace> trace_for(const ops::TraceCall& call) {
    return cache.get(runtime::PlanKey::begin(runtime::PlanKind::kTraced), call,
                     [&](const std::vector<Traced>& inputs) {
                       const std::vector<Traced> results = function(inputs);
                       return std::vector<Argument>(results.begin(), results.end());
                     });
  }

  TracedFunction function;
  ops::TraceCache cache;
};

Fused::Fused(TracedFunction function) : state_(std::make_shared<State>()) {
  RESTRIDE_CHECK(function != nullptr, "fuse: the function is empty");
  state_->function = std::move(function);
}

std::vector<Tensor> Fused::operator()(const std::vector<Tensor>& inputs,
                                      const FusedOptions& options, Where where) const {
  const runtime::CallScope scope(where);
  const ops::TraceCall call{"fuse", inputs, options.out};
  return ops::run_trace(*state_->trace_for(call), call);
}

Explanation Fused::explain(const std::vector<Tensor>& inputs, const FusedOptions& options) const {
  const ops::TraceCall call{"explain", inputs, options.out};
  return ops::explain_trace(*state_->trace_for(call), call);
}

}  // namespace restride
