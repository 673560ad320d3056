#pragma once

// NumPy goes through its C API, which unlike its DLPack support knows ml_dtypes' types.

#include "binding/runtime/interop/interop.h"
#include "restride/runtime/tensor.h"

namespace restride::python {

/// Does not import NumPy.
bool is_numpy(nb::handle object);
/// Without `keep`, the caller keeps the array alive.
Tensor from_numpy(std::string_view op, nb::handle object, Keep keep);
nb::object to_numpy(const Tensor& tensor);

}  // namespace restride::python
