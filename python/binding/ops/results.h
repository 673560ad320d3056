#pragma once

// The `out` argument, the kind of result and recorded operands, handled once for all ops.

#include <algorithm>

#include "binding/runtime/interop/interop.h"
#include "restride/ops/ops.h"

namespace restride::python {

/// Gives `compute()`, or else what the op equals in the library that is recording its operands.
template <class Compute, class... Args>
nb::object unless_recorded(std::string_view op, const Compute& compute, const Args&... arguments) {
  try {
    return compute();
  } catch (const NeedsRecording&) {  // NOLINT(bugprone-empty-catch): handled below
  }
  return nb::module_::import_("restride._fuse.recorded")
      .attr("call")(to_python(op), nb::handle(arguments)...);
}

/// Runs `compute(out)` and returns `out` itself if given, or else a tensor of the kind of `like`.
template <class Compute>
nb::object produce(std::string_view op, nb::handle like, nb::handle out, int64_t elements,
                   const Compute& compute) {
  if (!out.is_none()) {
    const Tensor target = to_tensor(op, out, Use::kWrite);
    {
      const ReleaseGil released(target.numel());
      compute(&target);
    }
    return nb::borrow(out);
  }
  const Tensor result = [&] {
    const ReleaseGil released(elements);
    return compute(nullptr);
  }();
  return Origin(like).give(result);
}

template <class Compute>
nb::object produce_from_list(std::string_view op, const nb::tuple& items, nb::handle out,
                             const Compute& compute) {
  const std::vector<Tensor> tensors = to_tensors(op, items, Use::kRead);
  int64_t elements = 0;
  for (const Tensor& tensor : tensors) elements += std::min<int64_t>(tensor.numel(), 1 << 20);
  const nb::handle like = tensors.empty() ? nb::handle(items) : nb::handle(items[0]);
  return produce(op, like, out, elements,
                 [&](const Tensor* target) { return compute(tensors, OutOptions{target}); });
}

}  // namespace restride::python
