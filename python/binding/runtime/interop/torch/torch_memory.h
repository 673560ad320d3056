#pragma once

// PyTorch frees a tensor's memory in two ways. The tensor may get another storage, as by
// `t.data = ...`, which is why restride holds the storage rather than the tensor. Or the storage
// itself may get other memory, as by `resize_` or `share_memory_`, which each use looks out for.

#include "binding/runtime/python.h"
#include "restride/runtime/tensor.h"

namespace restride::python {

/// Of the first element. Null if PyTorch does not give it.
void* address_of(nb::handle object);

/// Refuses a tensor that reaches past its storage, as one of FSDP's does while that is released.
void check_within_storage(std::string_view op, nb::handle object, const Tensor& view);

/// Makes `view`, of the tensor `object`, safe to keep.
void watch_torch_memory(nb::handle object, const Tensor& view);

/// PyTorch's own view of the same storage, if that is where the tensor lies.
nb::object as_torch_view(const Tensor& tensor);

}  // namespace restride::python
