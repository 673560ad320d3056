#pragma once

// What the GPU kernels need of a platform, for running them on the host.

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/unroll.h"
#include "lockstep_threads.h"

#define RESTRIDE_OUT_OF_LINE

namespace restride::gpu {

inline uint8_t* global(uint64_t address) {
  return reinterpret_cast<uint8_t*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline void load_with_line(uint64_t address, std::array<uint32_t, 4>& words) {
  if (address % sizeof(words) != 0) __builtin_trap();
  __builtin_memcpy(words.data(), global(address), sizeof(words));
}

inline uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> (shift % 32));
}

using BlockThreads = test::LockstepThreads<256>;

inline void block_barrier() { BlockThreads::sync(); }

inline uint32_t shuffle_xor(uint32_t word, uint32_t lanes) {
  if (lanes >= 32) __builtin_trap();
  return BlockThreads::exchange(word, BlockThreads::current() ^ lanes);
}

}  // namespace restride::gpu
