#pragma once

// A call's tensors in the form that its transport needs.

#include <span>
#include <string_view>
#include <vector>

#include "restride/runtime/tensor.h"

namespace restride::distributed {

/// Those that have that form are not copied. Others are, by the executor's ordinary copies.
class StandIns {
 public:
  struct Form {
    bool needs_host = false;
    /// One dimension, in row-major order.
    bool is_flat = false;
  };

  /// Refuses outputs that are read-only or overlap.
  StandIns(std::string_view op, std::span<const Tensor> inputs, std::span<const Tensor> outputs,
           Form form);

  /// The outputs and then the inputs.
  std::span<const Tensor> all() const { return tensors_; }
  std::span<const Tensor> inputs() const { return all().subspan(originals_.size()); }
  std::span<const Tensor> outputs() const { return all().first(originals_.size()); }

  /// Brings the results to the real outputs.
  void finish() const;

 private:
  std::span<const Tensor> originals_;
  std::vector<Tensor> tensors_;
};

/// A flat view, if the strides allow one.
std::optional<Tensor> flat_view(const Tensor& tensor);

/// The shape and dtype of `tensor`, with no memory.
Tensor shape_only(const Tensor& tensor);

}  // namespace restride::distributed
