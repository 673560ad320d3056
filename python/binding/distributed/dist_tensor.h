#pragma once

// What an rs.DistTensor holds.

#include <algorithm>

#include "binding/runtime/interop/followed.h"
#include "binding/runtime/interop/interop.h"
#include "restride/distributed/dist_tensor.h"

namespace restride::python {

inline bool is_intact(const DistTensor& tensor) {
  return std::ranges::all_of(tensor.local(),
                             [](const Tensor& own) { return own.storage()->is_intact(); });
}

/// A DistTensor, and the kind of tensor that it hands out.
struct PyDistTensor {
  bool has_changed() const {
    return !is_intact(tensor) || std::ranges::any_of(followed, &Followed::has_changed);
  }

  DistTensor tensor;
  Origin origin;
  /// The tensors that it has adopted.
  std::vector<Followed> followed{};
};

}  // namespace restride::python
