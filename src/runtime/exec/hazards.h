#pragma once

// Finds where an op's outputs overlap its inputs, which must then be copied first.

#include <span>
#include <string_view>
#include <vector>

#include "core/function_ref.h"
#include "plan/move/plan.h"
#include "restride/runtime/tensor.h"

namespace restride::runtime {

/// The tensors that a plan runs on, by buffer number: first those it writes, then those it reads.
struct Buffers {
  std::span<const Tensor* const> tensors;
  size_t num_outputs = 1;
};

inline std::vector<const Tensor*> pointers_to(std::span<const Tensor> tensors) {
  std::vector<const Tensor*> pointers;
  pointers.reserve(tensors.size());
  for (const Tensor& tensor : tensors) pointers.push_back(&tensor);
  return pointers;
}

struct Hazards {
  /// A flag per buffer, set for inputs that the plan would overwrite while it reads them. Empty if
  /// there is none.
  std::vector<bool> endangered;
  /// The plan copies a tensor onto itself.
  bool is_identity = false;
};

/// Refuses outputs that are read-only or that overlap themselves or each other.
Hazards find_hazards(std::string_view op, const plan::Plan& plan, Buffers buffers);

/// Calls `visit` for each output and each later buffer that may share memory with it.
void find_overlaps(Buffers buffers, FunctionRef<void(size_t output, size_t other)> visit);

bool may_overlap(const Tensor& a, const Tensor& b);

}  // namespace restride::runtime
