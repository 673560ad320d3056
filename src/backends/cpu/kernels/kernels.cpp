#include "backends/cpu/kernels/kernels.h"

#include "backends/cpu/kernels/targets.h"
#include "core/check.h"
#include "core/system/process_wide.h"
#include "core/text.h"

namespace restride::cpu {

const std::vector<Kernels>& supported_kernels() {
  return process_wide([] {
    std::vector<Kernels> result;
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      Kernels& kernels = result.emplace_back();
      kernels.name = hwy::TargetName(target);
      add_copy_kernels(target, kernels);
      add_permute_kernels(target, kernels);
      add_cast_kernels(target, kernels);
      add_reduce_kernels(target, kernels);
      add_pointwise_kernels(target, kernels);
      add_lookup_kernels(target, kernels);
      add_quantize_kernels(target, kernels);
      add_weight_kernels(target, kernels);
      add_scan_kernels(target, kernels);
    }
    return result;
  });
}

const Kernels& find_kernels(std::string_view name) {
  std::string known;
  for (const Kernels& kernels : supported_kernels()) {
    if (name.empty() || to_lower(name) == to_lower(kernels.name)) return kernels;
    known += (known.empty() ? "" : ", ") + kernels.name;
  }
  fail("RESTRIDE_SIMD: {} is not one of this machine's targets: {}", quote(name), known);
}

}  // namespace restride::cpu
