#pragma once

// Comes after the generated text, which defines `Generated` and `kResidentBlocks`. The table is the
// launch's argument if RESTRIDE_INLINE_TABLE_BYTES is not 0, and else in device memory.

namespace restride::gpu {

#if RESTRIDE_INLINE_TABLE_BYTES > 0
struct alignas(16) InlineTable {
  uint8_t bytes[RESTRIDE_INLINE_TABLE_BYTES];
};
#define RESTRIDE_TABLE_ARGUMENT const __grid_constant__ InlineTable table
#define RESTRIDE_TABLE_BYTES table.bytes
#else
#define RESTRIDE_TABLE_ARGUMENT const uint8_t* __restrict__ table
#define RESTRIDE_TABLE_BYTES table
#endif

extern "C" __global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    restride_moves(RESTRIDE_TABLE_ARGUMENT) {
  extern __shared__ Chunk image[];
  const Generated kernel({RESTRIDE_TABLE_BYTES}, blockIdx.x, reinterpret_cast<uint8_t*>(image));
#if RESTRIDE_INLINE_TABLE_BYTES == 0
  // The job's words would otherwise miss the cache one after another.
  if (threadIdx.x < 16) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(kernel.job_address() - 384 + 32 * threadIdx.x));
  }
#endif
  if (!kernel.begin(threadIdx.x)) return;
  __syncthreads();
  kernel.finish(threadIdx.x);
}

}  // namespace restride::gpu
