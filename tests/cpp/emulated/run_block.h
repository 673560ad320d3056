#pragma once

#include "backends/gpu/kernels/kernel.h"

namespace restride::gpu {

template <class... Bodies>
constexpr bool has_teams(const Kernel<Bodies...>* /*kernel*/) {
  return (requires { Bodies::kIsColumnar; } || ...);
}

/// The threads take turns, up to the barrier and then after it.
template <class Generated>
void run_block(const uint8_t* table, uint32_t block, uint8_t* shared) {
  const Generated kernel({table}, block, shared);
  bool goes_on = false;
  if constexpr (has_teams(static_cast<const Generated*>(nullptr))) {
    BlockThreads::run([&](int thread) { goes_on = kernel.begin(thread); });
  } else {
    for (uint32_t thread = kBlockThreads; thread-- > 0;) goes_on = kernel.begin(thread);
  }
  for (uint32_t thread = 0; goes_on && thread < kBlockThreads; ++thread) kernel.finish(thread);
}

}  // namespace restride::gpu
