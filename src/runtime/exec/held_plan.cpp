#include "runtime/exec/held_plan.h"

namespace restride::runtime {

HeldPlan::HeldPlan(std::string_view op, Device device, plan::Plan plan, std::vector<Tensor> tensors)
    : op_(op), device_(device), tensors_(std::move(tensors)), pointers_(pointers_to(tensors_)) {
  addresses_.reserve(tensors_.size());
  for (const Tensor& tensor : tensors_)
    addresses_.push_back(static_cast<std::byte*>(tensor.data_ptr()));
  compiled_ = Runtime::of(device)->executor().compile(std::move(plan));
}

void HeldPlan::enqueue(Queue& queue) const {
  const Launch launch{op_, compiled_, pointers_, addresses_};
  device() == Device() ? run_on_host(launch) : queue.launch(launch);
}

}  // namespace restride::runtime
