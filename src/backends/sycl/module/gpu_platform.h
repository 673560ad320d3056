#pragma once

// What the shared kernels need from SYCL.

#include <array>
#include <cstdint>
#include <sycl/sycl.hpp>

#include "backends/gpu/kernels/codecs.h"
#include "core/unroll.h"

#define RESTRIDE_OUT_OF_LINE [[gnu::noinline]]

namespace restride::gpu {

inline auto* in_global_space(uint64_t address) {
  using Pointer = sycl::decorated_global_ptr<uint8_t>::pointer;
  return reinterpret_cast<Pointer>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline uint8_t* global(uint64_t address) { return in_global_space(address); }

inline void load_with_line(uint64_t address, std::array<uint32_t, 4>& words) {
  struct alignas(16) Aligned {
    std::array<uint32_t, 4> words;
  };
  words = reinterpret_cast<const Aligned*>(global(address))->words;
}

inline uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> (shift % 32));
}

// Only teams of several threads need these, and an interpreter has none.
void block_barrier();
uint32_t shuffle_xor(uint32_t word, uint32_t lanes);

template <>
struct NativeCodec<Float16> {
  static uint16_t encode(float value) { return sycl::bit_cast<uint16_t>(sycl::half(value)); }
  static float decode(uint16_t bits) { return sycl::bit_cast<sycl::half>(bits); }
};

}  // namespace restride::gpu
