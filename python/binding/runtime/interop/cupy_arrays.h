#pragma once

// CuPy lends its current stream and its memory pool, as PyTorch does.

#include "binding/runtime/python.h"
#include "restride/runtime/tensor.h"

namespace restride::python {

/// Does not import CuPy.
bool is_cupy(nb::handle object);
Tensor from_cupy(std::string_view op, nb::handle object);

}  // namespace restride::python
