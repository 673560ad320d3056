#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "plan/plan.h"
#include "restride/runtime/tensor.h"

namespace restride {

/// The tensors that a plan runs on, by buffer number: first those it writes, then those it reads.
struct Buffers {
  std::span<const Tensor* const> tensors;
  size_t num_outputs = 1;
};

struct Hazards {
  /// A flag per buffer, set for inputs that the plan would overwrite while it reads them. Empty if
  /// there is none.
  std::vector<bool> endangered;
  /// The plan copies a tensor onto itself.
  bool is_identity = false;
};

/// Refuses outputs that are read-only or that overlap themselves or each other.
Hazards find_hazards(std::string_view op, const Plan& plan, Buffers buffers);

bool may_overlap(const Tensor& a, const Tensor& b);

}  // namespace restride
