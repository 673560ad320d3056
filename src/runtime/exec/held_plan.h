#pragma once

// A plan whose runs cost the host nothing for each tensor.

#include <string_view>
#include <vector>

#include "runtime/device/runtime.h"

namespace restride::runtime {

/// For a caller that vouches for what the executor would check or hold at each run: the device
/// reaches the tensors, they do not overlap, and it keeps their memory in place until it has
/// waited.
class HeldPlan {
 public:
  /// `op` is a literal.
  HeldPlan(std::string_view op, Device device, plan::Plan plan, std::vector<Tensor> tensors);
  HeldPlan(HeldPlan&&) = default;
  HeldPlan& operator=(HeldPlan&&) = default;
  ~HeldPlan() = default;

  Device device() const { return device_; }
  void enqueue(Queue& queue) const;

 private:
  std::string_view op_;
  Device device_;
  std::vector<Tensor> tensors_;
  std::vector<const Tensor*> pointers_;
  std::vector<std::byte*> addresses_;
  std::shared_ptr<const CompiledPlan> compiled_;
};

}  // namespace restride::runtime
