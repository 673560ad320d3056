#pragma once

// What the shared kernels need from CUDA. NVRTC compiles every function for the device.

#include <array>
#include <cstdint>

#include "backends/gpu/kernels/codecs.h"
#include "core/unroll.h"

#define RESTRIDE_OUT_OF_LINE __noinline__

namespace restride::gpu {

inline uint8_t* global(uint64_t address) {
  return static_cast<uint8_t*>(__cvta_global_to_generic(address));
}

/// Loads 16 aligned bytes, and has the cache fetch the rest of their line: the ends of misaligned
/// runs then come from memory in one piece, for this block and its neighbour.
inline void load_with_line(uint64_t address, std::array<uint32_t, 4>& words) {
  asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
}

/// 32 bits of the pair, from bit `shift % 32` on.
inline uint32_t funnel_shift(uint32_t low, uint32_t high, uint32_t shift) {
  return __funnelshift_r(low, high, shift);
}

inline void block_barrier() { __syncthreads(); }

inline uint32_t shuffle_xor(uint32_t word, uint32_t lanes) {
  return __shfl_xor_sync(~0U, word, lanes);
}

// An exact division takes ten instructions and erfc fifty, which memory does not hide for bfloat16.

/// Within one unit in the last place, unless that is subnormal.
inline float near_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

template <>
inline float native_function<Pointwise::kRsqrt>(float x) {
  return rsqrtf(x);
}

template <>
inline float native_function<Pointwise::kSigmoid>(float x) {
  return near_reciprocal(1 + expf(-x));
}

template <>
inline float native_function<Pointwise::kNdtr>(float x) {
  std::array<float, 8> coefficients = scalar::normal_tail_coefficients();
  const float t = near_reciprocal(fmaf(fabsf(x), 0.3F, 1));
  float sum = coefficients[0];
  RESTRIDE_UNROLL
  for (int i = 1; i < 8; ++i) sum = fmaf(sum, t, coefficients[i]);
  float decay;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(x * x * -0.72134752F));
  const float tail = sum * t * decay;
  return x < 0 ? tail : 1 - tail;
}

template <>
inline float native_function<Pointwise::kGelu>(float x) {
  return x * native_function<Pointwise::kNdtr>(x);
}

// These make a pair, because ptxas 13.0 turns a store of a lone half's low byte into a conversion
// of its value.

template <>
struct NativeCodec<BFloat16> : BFloat16 {
  static uint16_t encode(float value) { return static_cast<uint16_t>(encode_pair(value, value)); }
  static uint32_t encode_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

template <>
struct NativeCodec<Float16> {
  static uint16_t encode(float value) { return static_cast<uint16_t>(encode_pair(value, value)); }
  static uint32_t encode_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static float decode(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

}  // namespace restride::gpu
