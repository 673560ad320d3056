#pragma once

// Tensors to and from other libraries through DLPack, without a copy.

#include "binding/runtime/interop/dlpack_abi.h"
#include "binding/runtime/python.h"
#include "restride/runtime/tensor.h"

namespace restride::python {

/// That of a producer, unless it is the host.
std::optional<Device> device_of(nb::handle producer);

/// For a view on CUDA or oneAPI.
Device gpu_of(const dlpack::View& view);

Tensor from_dlpack_view(std::string_view op, const dlpack::View& view, WrapOptions options);
/// Takes ownership, also when it throws.
Tensor from_dlpack_tensor(std::string_view op, dlpack::Versioned* managed);
/// Through the object's `__dlpack__`. If it `waits`, our current stream comes after the producer's.
Tensor from_dlpack_producer(std::string_view op, nb::handle producer, bool waits = true);

/// The caller owns the result.
dlpack::Versioned* to_dlpack_tensor(const Tensor& tensor);
nb::tuple to_dlpack_device(Device device);
/// `Tensor.__dlpack__`.
nb::object to_dlpack_capsule(const Tensor& tensor, nb::handle stream, nb::handle max_version,
                             nb::handle device, std::optional<bool> copy);

}  // namespace restride::python
