#include "comm/working_copies.h"

#include "restride/ops/ops.h"
#include "runtime/hazards.h"
#include "runtime/runtime.h"

namespace restride {

WorkingCopies::WorkingCopies(std::string_view op, std::span<const Tensor> inputs,
                             std::span<const Tensor> outputs, bool uses_fabric)
    : originals_(outputs), tensors_(outputs.begin(), outputs.end()) {
  tensors_.insert(tensors_.end(), inputs.begin(), inputs.end());
  const std::vector<bool> endangered =
      find_hazards(op, Plan(), {pointers(), outputs.size()}).endangered;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    Tensor& tensor = tensors_[i];
    if (!uses_fabric && tensor.device() != Device()) {
      tensor = i < outputs.size() ? empty(tensor.shape(), tensor.dtype()) : tensor.to(Device());
      has_copies_ = true;
    } else if (!endangered.empty() && endangered[i]) {
      tensor = tensor.clone();
      has_copies_ = true;
    }
  }
  if (uses_fabric || !Runtime::has_devices()) return;
  const auto first_input = tensors_.begin() + std::ssize(outputs);
  announce_host_access(LaunchOptions{
      {first_input, tensors_.end()}, {tensors_.begin(), first_input}, std::string(op)});
}

std::vector<const Tensor*> WorkingCopies::pointers() const {
  std::vector<const Tensor*> result;
  result.reserve(tensors_.size());
  for (const Tensor& tensor : tensors_) result.push_back(&tensor);
  return result;
}

void WorkingCopies::finish() const {
  for (size_t i = 0; i < originals_.size(); ++i) {
    if (tensors_[i].device() != originals_[i].device()) copy(originals_[i], tensors_[i]);
  }
}

}  // namespace restride
