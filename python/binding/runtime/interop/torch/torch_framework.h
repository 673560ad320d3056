#pragma once

// Lets ops on PyTorch's GPU tensors follow PyTorch's current stream and use its memory.

#include <map>
#include <tuple>

#include "binding/runtime/interop/dlpack_abi.h"
#include "binding/runtime/python.h"
#include "runtime/interop/framework.h"

namespace restride::python {

/// PyTorch's streams and allocator, on CUDA and XPU. It is never destroyed.
class TorchFramework final : public runtime::Framework {
 public:
  TorchFramework(nb::handle module, const dlpack::ExchangeApi& api) : module_(module), api_(api) {}

  uintptr_t current_stream(Device device) const override;
  Tensor empty(const Dims& shape, DType dtype, Device device) const override;
  Tensor empty_strided(const Layout& layout, DType dtype, Device device) const override;

  // These two need the GIL.

  /// Has the allocator keep a tensor's memory from reuse until the current stream is done with it.
  /// Unlike holding the tensor, that costs no memory. False if this allocator cannot.
  bool defer_reuse(nb::handle tensor, Device device) const;
  /// Makes a GPU's tensor safe to use on the current stream. If it is one that `empty` made, this
  /// gives PyTorch's own object for it, which can be resized and recorded as any other.
  nb::object hand_over(const Tensor& tensor) const;

 private:
  /// torch.cuda or torch.xpu.
  nb::object module_for(Device device) const;

  nb::handle module_;
  const dlpack::ExchangeApi& api_;
  // The GIL guards these.
  mutable nb::handle record_stream_;
  /// torch.empty_strided with its dtype and device given, which PyTorch is slow to parse from text.
  mutable std::map<std::tuple<DType, DeviceType, int>, nb::handle> allocators_;
  mutable std::map<std::pair<int, uintptr_t>, nb::handle> streams_;
};

}  // namespace restride::python
