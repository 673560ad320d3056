#pragma once

#include <vector>

#include "python.h"
#include "restride/runtime/tensor.h"

namespace restride::python {

enum class Use : uint8_t {
  kRead,   // during this call
  kWrite,  // during this call
  kKeep,   // for as long as the Tensor lives
};

/// The library that a tensor came from, so that results can go back to it.
class Origin {
 public:
  explicit Origin(nb::handle tensor);

  /// Shares the memory.
  nb::object give(const Tensor& tensor) const;

 private:
  enum class Kind : uint8_t { kRestride, kNumpy, kTorch, kOther };

  Kind kind_ = Kind::kRestride;
  nb::object from_dlpack_;
};

/// Views an rs.Tensor, a NumPy array, a PyTorch tensor or any DLPack producer.
Tensor to_tensor(std::string_view op, nb::handle object, Use use);
std::vector<Tensor> to_tensors(std::string_view op, const nb::tuple& objects, Use use);
bool is_tensor(nb::handle object);

}  // namespace restride::python
