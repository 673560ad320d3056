#pragma once

// Comes after the definitions of RESTRIDE_TASK, RESTRIDE_KERNEL and RESTRIDE_FORM.

#include "gpu_platform.h"
#include "tasks/all.h"

namespace restride::tasks {

struct Warp {
  using Half = gpu::NativeCodec<Float16>;
  using BFloat = gpu::NativeCodec<BFloat16>;
  static constexpr int kSize = 32;
  static constexpr bool kHasFastSubnormals = true;

  int lane;

  uint32_t shuffle(uint32_t word, int from) const { return __shfl_sync(~0U, word, from); }
  void sync() const { __syncwarp(); }
  static int64_t add(int64_t* address, int64_t amount) {
    return atomicAdd(reinterpret_cast<uint64_t*>(address), amount);
  }
  static void fence() { __threadfence_system(); }
};

/// 64 registers a thread: a lookup hides its waits behind other warps.
extern "C" __global__ void __launch_bounds__(kWarpsPerBlock* Warp::kSize, 32 / kWarpsPerBlock)
    RESTRIDE_KERNEL(const __grid_constant__ Launched<RESTRIDE_TASK> launched) {
  launched.run_as(RESTRIDE_FORM, Warp{static_cast<int>(threadIdx.x % Warp::kSize)},
                  int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / Warp::kSize);
}

}  // namespace restride::tasks
