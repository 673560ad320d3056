#pragma once

// Lets ops on PyTorch's GPU tensors follow PyTorch's current stream and use its memory.

#include <map>
#include <optional>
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

  // The rest need the GIL.

  /// Has the allocator keep a tensor's memory from reuse until one stream is done with it. Unlike
  /// holding the tensor, that costs no memory.
  class StreamRecorder {
   public:
    explicit StreamRecorder(nb::object stream);
    void record(nb::handle tensor) const;

   private:
    /// As c10::Stream is laid out.
    struct NativeStream {
      int8_t device_type;
      int8_t device_index;
      int64_t id;
    };

    nb::handle stream_;
    NativeStream native_;
    void (*record_natively_)(void* const* tensor, NativeStream stream) = nullptr;
  };
  /// For the current stream. Null if this allocator cannot defer reuse.
  const StreamRecorder* recorder_for(Device device) const;
  /// Makes a GPU's tensor safe to use on the current stream. If it is one that `empty` made, this
  /// gives PyTorch's own object for it, which can be resized and recorded as any other.
  nb::object hand_over(const Tensor& tensor) const;

 private:
  /// PyTorch's objects, which it is slow to parse from text.
  struct Allocator {
    nb::handle device;
    nb::handle dtype;
  };

  /// torch.cuda or torch.xpu.
  nb::object module_for(Device device) const;
  nb::object allocate(const Layout& layout, DType dtype, Device device) const;

  nb::handle module_;
  const dlpack::ExchangeApi& api_;
  // The GIL guards these.
  mutable std::optional<bool> can_record_;
  mutable std::map<std::tuple<DType, DeviceType, int>, Allocator> allocators_;
  /// How Inductor's programs allocate on the current GPU, without PyTorch's dispatcher.
  mutable nb::handle empty_on_current_;
  mutable nb::handle current_device_;
  mutable std::map<std::pair<int, uintptr_t>, StreamRecorder> recorders_;
};

}  // namespace restride::python
