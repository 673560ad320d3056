#pragma once

// What the ops on restride's own kernels share.

#include "shim.h"

namespace restride::shim {

using Arguments = c10::ArrayRef<c10::IValue>;

/// Tries `kOwn`, which writes to argument `kResult`. What that refuses goes to PyTorch's kernel,
/// which then computes it or raises PyTorch's own error.
template <bool (*kOwn)(Arguments), size_t kResult>
void own_or_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const Arguments arguments = torch::jit::last(*stack, count);
  if (!kOwn(arguments)) return run_on_cpu(op, stack);
  c10::IValue result = arguments[kResult];
  torch::jit::drop(*stack, count);
  stack->push_back(std::move(result));
}

/// It is on a sim device, restride knows its dtype, and its memory holds its values.
inline bool is_plain(const at::Tensor& tensor) {
  return is_sim(tensor) && dtype_code(tensor.scalar_type()) != kOpaque && !tensor.is_conj() &&
         !tensor.is_neg() && !tensor._is_zerotensor();
}

/// Nothing for an integer beyond int64.
inline std::optional<Number> number_of(const at::Scalar& value) {
  using Kind = Number::Kind;
  if (value.isBoolean()) return Number{.kind = Kind::kBool, .integer = value.toBool() ? 1 : 0};
  if (value.isFloatingPoint()) return Number{.kind = Kind::kReal, .real = value.toDouble()};
  if (value.isComplex()) {
    const c10::complex<double> parts = value.toComplexDouble();
    return Number{.kind = Kind::kComplex, .real = parts.real(), .imaginary = parts.imag()};
  }
  if (value.type() == at::kUInt64) return std::nullopt;
  return Number{.integer = value.toLong()};
}

inline std::shared_ptr<void> hold(const at::Tensor& tensor) {
  return {std::make_shared<c10::Storage>(tensor.storage()),
          tensor.storage().unsafeGetStorageImpl()};
}

}  // namespace restride::shim
