#pragma once

// PyTorch goes through DLPack's C table, which takes a fraction of the time of __dlpack__. That
// table knows nothing of autograd or of lazy conjugation, so those are checked here.

#include "interop.h"

namespace restride::python {

/// Does not import PyTorch.
bool is_torch(nb::handle object);
/// False also while PyTorch has not been imported.
bool torch_records_gradients();
/// For CUDA or XPU.
bool torch_has(DeviceType type);
Tensor from_torch(std::string_view op, nb::handle object, Use use, bool keep);
nb::object to_torch(const Tensor& tensor);

}  // namespace restride::python
