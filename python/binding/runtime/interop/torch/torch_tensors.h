#pragma once

// PyTorch goes through DLPack's C table, which takes a fraction of the time of __dlpack__. That
// table knows nothing of autograd or of lazy conjugation, so those are checked here.

#include <array>
#include <optional>
#include <vector>

#include "binding/runtime/interop/interop.h"

namespace restride::python {

/// Does not import PyTorch.
bool is_torch(nb::handle object);
/// For a PyTorch tensor.
bool requires_grad(nb::handle tensor);
/// For CUDA or XPU.
bool torch_has(DeviceType type);
Tensor from_torch(std::string_view op, nb::handle object, Use use, Keep keep);
/// `views` has the first few of `objects`, viewed for reading, and the last of them is PyTorch's.
/// This appends as many more as are of its kind, for which most of PyTorch's answers are known.
void append_alike(std::string_view op, const nb::tuple& objects, Keep keep,
                  std::vector<Tensor>& views);
nb::object to_torch(const Tensor& tensor);

/// Which elements a PyTorch tensor stands for.
struct TorchPlace {
  void* data = nullptr;
  std::array<int32_t, 3> device_and_dtype{};
  Dims shape;
  Dims strides;

  bool operator==(const TorchPlace&) const = default;
};
/// Nothing for a tensor without memory.
std::optional<TorchPlace> place_of(nb::handle tensor);

}  // namespace restride::python
