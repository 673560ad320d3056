#pragma once

// Reads a PyTorch tensor's own fields, where a call into PyTorch would cost too much. A new tensor
// shows on first use where they lie.

#include <array>
#include <optional>
#include <span>

#include "binding/runtime/python.h"

namespace restride::python {

/// What the attribute `_cdata` gives, at a tenth of its cost.
void* implementation_of(nb::handle tensor);

/// False with a PyTorch that has other fields, where callers take their slower way. The first call
/// runs a few of PyTorch's ops.
bool knows_fields();

/// A tensor's fields, if `knows_fields`. They are valid while no Python runs.
class TorchFields {
 public:
  explicit TorchFields(nb::handle tensor)
      : words_(static_cast<const uintptr_t*>(implementation_of(tensor))) {}

  /// Without it, the tensor requires no gradient.
  bool has_autograd_state() const;
  /// Whether it is a lazy negation or conjugate.
  bool is_lazy() const;
  /// The two have one dtype and device, and PyTorch's dispatcher treats them alike.
  bool is_like(TorchFields other) const;
  /// For a tensor that is like another.
  std::span<const int64_t> shape() const;
  std::span<const int64_t> strides() const;

 private:
  const uintptr_t* words_;
};

/// Notices when a tensor, or a DTensor's local one, gets other memory, sizes, strides or another
/// dtype. It holds no reference. Any thread may use it while the one that has the GIL waits, if
/// there still is some Python object at the tensor's address.
class TensorWatch {
 public:
  /// Nothing for a tensor that it cannot follow.
  static std::optional<TensorWatch> of(nb::handle tensor);

  /// The same for views of one storage.
  const void* storage() const { return storage_; }
  /// Of many that are checked in turn, this one is due soon.
  void prefetch() const;
  bool has_changed() const;
  /// Lets autograd notice a write. It has not changed.
  void increment_version() const;

 private:
  using Words = const uintptr_t*;

  uint64_t hash() const;

  /// For a DTensor, `outer_` has `inner_` in its word number `slot_`. Else they are one.
  Words outer_ = nullptr;
  Words inner_ = nullptr;
  Words implementation_ = nullptr;
  Words storage_ = nullptr;
  std::array<const PyTypeObject*, 2> types_{};
  size_t slot_ = 0;
  uint64_t hash_ = 0;
};

}  // namespace restride::python
