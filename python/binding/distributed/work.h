#pragma once

// What `async_op=True` returns, for Group and for torch.distributed.

#include "binding/runtime/interop/interop.h"
#include "restride/distributed/group.h"

namespace restride::python {

/// A Work, and the Python object for its result.
struct PyWork {
  Work work;
  Origin origin{};
  /// The caller's own `out`, or a new result once it has been handed out.
  nb::object result{};
  /// Its tensors, which are `in_place` until it is known to be over.
  std::vector<Tensor> used{};
};

}  // namespace restride::python
