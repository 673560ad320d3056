// The casts that PyTorch makes on a GPU, from its own lists.

#include <ATen/autocast_mode.h>

#include "shim.h"

namespace restride::shim {
namespace {

void refuse_autocast(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false,
              "binary_cross_entropy and BCELoss are unsafe to autocast; use "
              "binary_cross_entropy_with_logits or BCEWithLogitsLoss");
}

}  // namespace

void register_autocast() {
  using namespace at;  // as the lists expect
  constexpr c10::DispatchKey kKey = c10::DispatchKey::AutocastPrivateUse1;
  sim_library("_", kKey).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& m = sim_library("aten", kKey);  // the name that the macros use
#define RESTRIDE_LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define RESTRIDE_FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define RESTRIDE_FP32_BY_DTYPE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define RESTRIDE_PROMOTE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(RESTRIDE_LOWER)
  AT_FORALL_FP32(RESTRIDE_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(RESTRIDE_FP32_BY_DTYPE)
  AT_FORALL_PROMOTE(RESTRIDE_PROMOTE)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  serve<refuse_autocast>(m, "binary_cross_entropy");
}

}  // namespace restride::shim
