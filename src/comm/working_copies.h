#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "restride/runtime/tensor.h"

namespace restride {

/// An exchange's tensors as it needs them: in host memory unless a fabric reaches them, and with no
/// input that an output would overwrite. Those that need nothing are not copied.
class WorkingCopies {
 public:
  /// Refuses outputs that are read-only or overlap.
  WorkingCopies(std::string_view op, std::span<const Tensor> inputs,
                std::span<const Tensor> outputs, bool uses_fabric);

  std::span<const Tensor> inputs() const { return std::span(tensors_).subspan(originals_.size()); }
  std::span<const Tensor> outputs() const { return std::span(tensors_).first(originals_.size()); }
  /// The outputs and then the inputs.
  std::vector<const Tensor*> pointers() const;

  bool has_copies() const { return has_copies_; }
  /// Brings the results to the real outputs.
  void finish() const;

 private:
  std::span<const Tensor> originals_;
  std::vector<Tensor> tensors_;
  bool has_copies_ = false;
};

}  // namespace restride
