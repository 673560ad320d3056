#pragma once

// Notices when a user's tensor gets other memory than the one that a plan is bound to.

#include <memory>
#include <optional>
#include <vector>

#include "binding/runtime/interop/torch/torch_tensors.h"
#include "binding/runtime/python.h"

namespace restride::python {

/// A user's PyTorch tensor that restride goes on using. `module.half()` gives such a tensor new
/// memory, and the old, though it is held, no longer has the tensor's values. It is used with the
/// GIL, and released on any thread.
class Followed {
 public:
  /// Adds nothing for the tensors of other libraries, whose memory is theirs for life.
  static void add(std::vector<Followed>& list, nb::handle object);

  bool has_changed() const;

 private:
  explicit Followed(nb::handle object);

  std::shared_ptr<void> object_;
  std::optional<TorchPlace> place_;
};

}  // namespace restride::python
