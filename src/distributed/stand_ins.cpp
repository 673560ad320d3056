#include "distributed/stand_ins.h"

#include "restride/ops/ops.h"
#include "runtime/device/runtime.h"
#include "runtime/interop/framework.h"

namespace restride::distributed {

StandIns::StandIns(std::string_view op, std::span<const Tensor> inputs,
                   std::span<const Tensor> outputs, Form form)
    : originals_(outputs), tensors_(outputs.begin(), outputs.end()) {
  runtime::find_hazards(op, plan::Plan(), {runtime::pointers_to(outputs), outputs.size()});
  tensors_.insert(tensors_.end(), inputs.begin(), inputs.end());
  for (size_t i = 0; i < tensors_.size(); ++i) {
    Tensor& tensor = tensors_[i];
    const Device device = form.needs_host ? Device() : tensor.device();
    if (device != tensor.device() || (form.is_flat && !flat_view(tensor))) {
      const Tensor dense = runtime::new_result(op, tensor.shape(), tensor.dtype(), device, tensor);
      tensor = i < outputs.size() ? dense : dense.copy_(tensor);
    }
    if (form.is_flat) tensor = *flat_view(tensor);
  }
  if (!form.needs_host || !runtime::Runtime::has_devices()) return;
  const auto first_input = tensors_.begin() + std::ssize(outputs);
  runtime::announce_host_access(LaunchOptions{
      {first_input, tensors_.end()}, {tensors_.begin(), first_input}, std::string(op)});
}

void StandIns::finish() const {
  for (size_t i = 0; i < originals_.size(); ++i) {
    const Tensor& out = originals_[i];
    if (tensors_[i].storage() != out.storage()) copy(out, tensors_[i].view(out.shape()));
  }
}

std::optional<Tensor> flat_view(const Tensor& tensor) {
  const std::optional<Layout> layout = tensor.layout().reshape({tensor.numel()});
  return layout ? std::optional(Tensor(tensor.storage(), *layout, tensor.dtype())) : std::nullopt;
}

Tensor shape_only(const Tensor& tensor) {
  return {std::make_shared<runtime::Storage>(), Layout::contiguous(tensor.shape()), tensor.dtype()};
}

}  // namespace restride::distributed
