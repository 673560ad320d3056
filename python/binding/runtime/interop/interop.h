#pragma once

// Any library's array as a Tensor, and a result as that library's array again.

#include <vector>

#include "binding/runtime/python.h"
#include "restride/runtime/tensor.h"

namespace restride::python {

enum class Use : uint8_t {
  kRead,   // during this call
  kWrite,  // during this call
  kKeep,   // for as long as the Tensor lives
  kRaw,    // as torch.distributed does: during this call, and unseen by autograd
};

/// A tensor's memory will not do: PyTorch is recording what happens to it, or it only stands for a
/// NumPy array. An op that has another way catches this.
class NeedsRecording : public ValueError {
 public:
  using ValueError::ValueError;
};

/// What a view of another library's memory does to stay valid.
enum class Keep : uint8_t {
  kNothing,  // the caller's arguments outlive it
  kHeld,     // it keeps the memory in place
  kWatched,  // it holds the owner, and notices if that lets go of the memory
};

/// A call on a large tensor releases the GIL, and another thread may then resize the tensor.
inline bool needs_holding(Keep keep, const Tensor& view) {
  return keep == Keep::kHeld || view.numel() > kElementsUnderGil;
}

/// The library that a tensor came from, so that results can go back to it.
class Origin {
 public:
  /// restride itself.
  Origin() = default;
  explicit Origin(nb::handle tensor);

  /// Shares the memory. A tensor on a device that the library does not know stays an rs.Tensor.
  nb::object give(const Tensor& tensor) const;

 private:
  enum class Kind : uint8_t { kRestride, kNumpy, kTorch, kOther };

  bool can_take(Device device) const;

  Kind kind_ = Kind::kRestride;
  /// For kOther.
  DeviceType type_ = DeviceType::kCpu;
  nb::object from_dlpack_;
};

/// Views an rs.Tensor, a NumPy array, a PyTorch tensor or any DLPack producer.
Tensor to_tensor(std::string_view op, nb::handle object, Use use);
/// The same for a call that may go on in the background. Such a view is `in_place`.
Tensor to_held_tensor(std::string_view op, nb::handle object, Use use, bool is_held);
std::vector<Tensor> to_tensors(std::string_view op, const nb::tuple& objects, Use use);
/// For a use that cannot check each time, such as an export: while the result lives, or until it is
/// `let_go`, the library that owns the memory cannot take it back.
Tensor in_place(std::string_view op, const Tensor& tensor);
void let_go(std::span<const Tensor> tensors);
bool is_tensor(nb::handle object);
/// Whether it stands for a tensor inside `rs.fuse`. The tracer defines this.
bool is_traced(nb::handle object);
/// The items of a list of tensors. Refuses one tensor, which is iterable too.
nb::tuple to_tensor_items(std::string_view op, std::string_view what, nb::handle values);

/// For code outside restride that is about to read it: a host tensor itself, and else a read-only
/// copy. `op` names the read in race reports.
Tensor expose_to_host(std::string_view op, const Tensor& tensor);

}  // namespace restride::python
