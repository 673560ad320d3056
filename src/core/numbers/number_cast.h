#pragma once

// How one number becomes another. Written without branches or tables, so that loops over these
// functions vectorize and give the same bits on every SIMD target. GPU kernels include this too.

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

namespace restride {

/// Truncates. What the wide type cannot hold, NaN included, becomes its lowest value, as on x86;
/// narrower types then wrap.
template <class Int, class Float>
[[gnu::always_inline]] inline Int float_to_int(Float value) {
  if constexpr (std::is_same_v<Int, uint64_t>) {
    constexpr auto kHalfRange = static_cast<Float>(0x1p63);
    const bool high = value >= kHalfRange;
    const auto low =
        static_cast<uint64_t>(float_to_int<int64_t>(high ? value - kHalfRange : value));
    return high ? low ^ (uint64_t{1} << 63) : low;
  } else {
    using Wide =
        std::conditional_t<sizeof(Int) == 8 || std::is_same_v<Int, uint32_t>, int64_t, int32_t>;
    constexpr auto kLowest = static_cast<Float>(sizeof(Wide) == 8 ? -0x1p63 : -0x1p31);
    return static_cast<Int>(static_cast<Wide>(std::abs(value) < -kLowest ? value : kLowest));
  }
}

/// Narrows and marks an inexact result in the last bit, so that a second rounding to a minifloat
/// gives what one rounding would.
[[gnu::always_inline]] inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const double widened = nearest;
  const uint32_t toward_zero =
      std::bit_cast<uint32_t>(nearest) - (std::abs(widened) > std::abs(value) ? 1U : 0U);
  return std::bit_cast<float>(toward_zero | (widened != value ? 1U : 0U));
}

inline constexpr uint32_t kFloatInfinityBits = 0x7F800000;
inline constexpr uint32_t kFloatQuietNanBits = 0x7FC00000;

enum class Specials : uint8_t {
  kIeee,          // infinities and NaNs
  kSaturating,    // no infinity: overflow gives the largest value, and all ones is NaN
  kUnsignedZero,  // no infinity or -0: the code of -0 is NaN, and overflow gives it
};

template <class Storage, int kMantissaBits, uint32_t kBias, Specials kSpecials>
struct BinaryMinifloat {
  using Bits = Storage;
  static constexpr int kSignShift = 8 * sizeof(Bits) - 1;
  static constexpr uint32_t kSign = 1U << kSignShift;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kMantissaMask = (1U << kMantissaBits) - 1;
  static constexpr uint32_t kTopExponent = (kSign - 1) & ~kMantissaMask;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr auto kSmallest = std::bit_cast<float>((128 - kBias - kMantissaBits) << 23);

  [[gnu::always_inline]] static Bits encode(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7FFFFFFF;
    const uint32_t sign = (bits >> 31) << kSignShift;
    const uint32_t half_to_even = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1);
    const uint32_t normal = (magnitude - kRebias + half_to_even) >> kDropped;
    // A sum whose last place is worth kSmallest lets the FPU round subnormals.
    constexpr float kAnchor = kSmallest * 0x1p23F;
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + kAnchor) -
                               std::bit_cast<uint32_t>(kAnchor);
    const uint32_t code = magnitude < kRebias + (1U << 23) ? subnormal : normal;
    const bool is_nan = magnitude > kFloatInfinityBits;
    if constexpr (kSpecials == Specials::kIeee) {
      const uint32_t nan =
          kTopExponent | (((magnitude | kFloatQuietNanBits) >> kDropped) & kMantissaMask);
      return static_cast<Bits>(sign | (is_nan ? nan : (code < kTopExponent ? code : kTopExponent)));
    } else if constexpr (kSpecials == Specials::kSaturating) {
      return static_cast<Bits>(sign | (is_nan ? kSign - 1 : (code < kSign - 2 ? code : kSign - 2)));
    } else {
      return static_cast<Bits>(code >= kSign ? kSign : (code == 0 ? 0 : sign | code));
    }
  }

  [[gnu::always_inline]] static float decode(Bits bits) {
    const uint32_t magnitude = bits & (kSign - 1);
    const uint32_t shifted = magnitude << kDropped;
    const auto subnormal =
        std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * kSmallest);
    uint32_t result = magnitude <= kMantissaMask ? subnormal : shifted + kRebias;
    if constexpr (kSpecials == Specials::kIeee) {
      result = magnitude == kTopExponent ? kFloatInfinityBits : result;
      result = magnitude > kTopExponent ? shifted | kFloatQuietNanBits : result;
    } else if constexpr (kSpecials == Specials::kSaturating) {
      result = magnitude == kSign - 1 ? kFloatQuietNanBits : result;
    } else {
      result = bits == kSign ? kFloatQuietNanBits : result;
    }
    return std::bit_cast<float>(result | ((bits & kSign) << (31 - kSignShift)));
  }
};

using Float8E4M3FN = BinaryMinifloat<uint8_t, 3, 7, Specials::kSaturating>;
using Float8E4M3FNUZ = BinaryMinifloat<uint8_t, 3, 8, Specials::kUnsignedZero>;
using Float8E5M2 = BinaryMinifloat<uint8_t, 2, 15, Specials::kIeee>;
using Float8E5M2FNUZ = BinaryMinifloat<uint8_t, 2, 16, Specials::kUnsignedZero>;
using Float16 = BinaryMinifloat<uint16_t, 10, 15, Specials::kIeee>;

struct BFloat16 {
  using Bits = uint16_t;

  [[gnu::always_inline]] static Bits encode(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    return static_cast<Bits>((value != value ? bits | kFloatQuietNanBits : rounded) >> 16);
  }
  [[gnu::always_inline]] static float decode(Bits bits) {
    return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16);
  }
};

/// A bare exponent. As in PyTorch, the sign is dropped and ties round up.
struct Float8E8M0 {
  using Bits = uint8_t;

  [[gnu::always_inline]] static Bits encode(float value) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
    const uint32_t code = (magnitude + (magnitude < (1U << 23) ? 1U << 21 : 1U << 22)) >> 23;
    return static_cast<Bits>(code < 255 ? code : 255);
  }
  [[gnu::always_inline]] static float decode(Bits bits) {
    const uint32_t normal = bits == 255 ? kFloatQuietNanBits : static_cast<uint32_t>(bits) << 23;
    return std::bit_cast<float>(bits == 0 ? 1U << 22 : normal);
  }
};

/// For a format of 16 bits. A GPU has one instruction for it.
template <class Codec>
uint32_t encode_pair(float low, float high) {
  if constexpr (requires { Codec::encode_pair(low, high); }) {
    return Codec::encode_pair(low, high);
  } else {
    return Codec::encode(low) | uint32_t{Codec::encode(high)} << 16;
  }
}

/// Between two native types: integers wrap, floats round to nearest even.
template <class To, class From>
[[gnu::always_inline]] inline To number_cast(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    return float_to_int<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace restride
