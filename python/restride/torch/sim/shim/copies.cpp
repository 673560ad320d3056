// Copies and fills, on restride's kernels.

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include "kernels.h"

namespace restride::shim {
namespace {

/// With the values that its memory holds.
at::Tensor without_lazy_bits(const at::Tensor& tensor) {
  at::Tensor plain = tensor.detach();
  plain._set_conj(false);
  plain._set_neg(false);
  return plain;
}

bool move_elements(const at::Tensor& dst, const at::Tensor& src, bool non_blocking) {
  View to = view_of(dst);
  View from = view_of(src);
  if (dst.scalar_type() != src.scalar_type() && (to.dtype == kOpaque || from.dtype == kOpaque)) {
    return false;
  }
  if (dst.is_cpu()) to.owner = non_blocking ? lend_to_device(dst) : hold(dst);
  if (src.is_cpu()) from.owner = hold(src);
  return bridge().copy(to, from, non_blocking);
}

/// For what restride refuses, such as 17 dimensions: each device does its part, and bytes cross.
void copy_in_steps(const at::Tensor& dst, const at::Tensor& src, bool non_blocking) {
  const at::Tensor sent = src.expand(dst.sizes()).to(dst.scalar_type()).contiguous();
  const at::Tensor landed = at::empty(dst.sizes(), dst.options());
  TORCH_CHECK(move_elements(landed.view(-1), sent.view(-1), non_blocking && !dst.is_cpu()),
              "copy_: a tensor does not lie in allocated memory; was its storage resized?");
  dst.copy_(landed);
}

bool copy(Arguments arguments) {
  const at::Tensor& dst = arguments[0].toTensor();
  const at::Tensor& src = arguments[1].toTensor();
  const bool non_blocking = arguments[2].toBool();
  TORCH_CHECK((is_sim(dst) || dst.is_cpu()) && (is_sim(src) || src.is_cpu()),
              "copy_: the tensors are on ", dst.device(), " and ", src.device(),
              "; go through the cpu");
  TORCH_CHECK(!dst._is_zerotensor(), "ZeroTensors are immutable");
  if (src._is_zerotensor()) return dst.zero_().defined();
  at::assert_no_internal_overlap(dst);
  at::assert_no_partial_overlap(dst, src);
  if (dst.is_conj() != src.is_conj() || dst.is_neg() != src.is_neg()) {
    at::Tensor values = without_lazy_bits(src);
    if (dst.is_conj() != src.is_conj()) values = values.conj_physical();
    if (dst.is_neg() != src.is_neg()) values = values.neg();
    return without_lazy_bits(dst).copy_(values, non_blocking).defined();
  }
  if (src.is_complex() && !dst.is_complex() && dst.scalar_type() != at::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  if (move_elements(dst, src, non_blocking)) return true;
  if (dst.device() == src.device()) return false;
  copy_in_steps(without_lazy_bits(dst), without_lazy_bits(src), non_blocking);
  return true;
}

at::Tensor copy_from(const at::Tensor& src, const at::Tensor& dst, bool non_blocking) {
  return dst.copy_(src, non_blocking);
}

at::Tensor copy_from_and_resize(const at::Tensor& src, const at::Tensor& dst) {
  return dst.resize_(src.sizes()).copy_(src);
}

at::Scalar only_element(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  return self.as_strided({}, {}).cpu().item();
}

bool fill_with(const at::Tensor& self, const at::Scalar& value) {
  const std::optional<Number> number = number_of(value);
  return number && is_plain(self) && bridge().fill(view_of(self), *number);
}

bool fill(Arguments arguments) {
  return fill_with(arguments[0].toTensor(), arguments[1].toScalar());
}

bool zero(Arguments arguments) { return fill_with(arguments[0].toTensor(), 0); }

bool fill_from_tensor(Arguments arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const at::Tensor& value = arguments[1].toTensor();
  return value.dim() == 0 && value.device() != self.device() && self.fill_(value.item()).defined();
}

}  // namespace

void register_copies(torch::Library& library) {
  // copy_ itself, because PyTorch resolves lazy bits before _copy_from, and by a copy.
  serve<own_or_cpu<copy, 0>>(library, "copy_");
  library.impl("_copy_from", TORCH_FN(copy_from));
  library.impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize));
  library.impl("_local_scalar_dense", TORCH_FN(only_element));
  serve<own_or_cpu<fill, 0>>(library, "fill_.Scalar");
  serve<own_or_cpu<fill_from_tensor, 0>>(library, "fill_.Tensor");
  serve<own_or_cpu<zero, 0>>(library, "zero_");
}

}  // namespace restride::shim
