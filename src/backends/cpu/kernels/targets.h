#pragma once

// Include before any Highway header.

// Every target compiles every kernel again. The low byte holds the extensions of AVX-512, which add
// nothing that these loops use; SVE and RVV vectors cannot be put in arrays, which they need.
#define HWY_DISABLED_TARGETS \
  (0xFF | HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

#include <hwy/targets.h>

#include <cstddef>
#include <cstdint>

namespace restride::cpu {

/// One target's entry in a HWY_EXPORT table. Highway's own choice is process-wide, and other
/// libraries share it.
template <class Function, size_t kSize>
Function for_target(int64_t target, Function const (&table)[kSize]) {  // NOLINT(*-c-arrays)
  hwy::ChosenTarget chosen;
  chosen.Update(target);
  return table[kSize == 1 ? 0 : chosen.GetIndex()];
}

}  // namespace restride::cpu
