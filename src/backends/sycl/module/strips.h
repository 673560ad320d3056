#pragma once

// A CPU's loops over evenly spaced elements, which may lie at any address.

#include <array>
#include <utility>

#include "backends/gpu/kernels/vectors.h"

namespace restride::gpu {

struct Strip {
  uint64_t address;
  int64_t stride;

  uint64_t at(int64_t index) const { return address + index * stride; }
};

template <class T, int kCount>
using Simd [[clang::ext_vector_type(kCount)]] = T;

/// A type that the device moves with one instruction.
template <int kBytes>
auto bits_of() {
  if constexpr (kBytes == 1) return uint8_t{};
  if constexpr (kBytes == 2) return uint16_t{};
  if constexpr (kBytes == 4) return uint32_t{};
  if constexpr (kBytes == 8) return uint64_t{};
  if constexpr (kBytes > 8) return Simd<uint32_t, kBytes / 4>{};
}
template <int kBytes>
using Bits = decltype(bits_of<kBytes>());

template <class T>
struct [[gnu::packed]] Unaligned {
  T value;
};

template <class T>
T read(uint64_t address) {
  return reinterpret_cast<const Unaligned<T>*>(global(address))->value;
}

template <class T>
void write(uint64_t address, T value) {
  reinterpret_cast<Unaligned<T>*>(global(address))->value = value;
}

/// Any address will do.
inline void prefetch(uint64_t address, int bytes) {
  sycl::decorated_global_ptr<uint8_t>(in_global_space(address)).prefetch(bytes);
}

/// Calls `visit.template operator()<kBytes>(offset)` for pieces that cover `count` bytes. The last
/// moves back until it is whole.
template <int kMost, class Visit>
[[gnu::always_inline]] inline void cover(int count, const Visit& visit) {
  if (count >= kMost) {
    RESTRIDE_NO_UNROLL
    for (int at = 0; at < count - kMost; at += kMost) visit.template operator()<kMost>(at);
    visit.template operator()<kMost>(count - kMost);
  } else if constexpr (kMost > 1) {
    cover<kMost / 2>(count, visit);
  }
}

/// Copies every `kStep`th element, as one of a few channels, and gives how many. It leaves at least
/// the last, so as not to read past it.
template <int kSize, int kStep>
[[gnu::always_inline]] inline int pick(Strip to, Strip from, int count) {
  constexpr int kLanes = kVectorBytes / kSize;
  using Vector = Simd<Bits<kSize>, kLanes>;
  const auto picked = [&]<int... kLane>(uint64_t at, std::integer_sequence<int, kLane...>) {
    const auto pair = [&](int first) {
      return __builtin_shufflevector(
          read<Vector>(at + smaller(first, kStep - 1) * kVectorBytes),
          read<Vector>(at + smaller(first + 1, kStep - 1) * kVectorBytes),
          (kLane * kStep % (2 * kLanes))...);
    };
    return __builtin_shufflevector(pair(0), pair(2),
                                   (kLane * kStep < 2 * kLanes ? kLane : kLanes + kLane)...);
  };
  int done = 0;
  RESTRIDE_NO_UNROLL
  for (; done + kLanes < count; done += kLanes)
    write(to.at(done), picked(from.at(done), std::make_integer_sequence<int, kLanes>()));
  return done;
}

template <int kSize>
[[gnu::always_inline]] inline void copy_strip(Strip to, Strip from, int count) {
  constexpr int kLineBytes = 64;
  if (to.stride == kSize && from.stride == kSize) {
    cover<kLineBytes>(count * kSize, [&]<int kBytes>(int at) {
      write(to.address + at, read<Bits<kBytes>>(from.address + at));
    });
    return;
  }
  if constexpr (kSize <= 8) {
    constexpr int kLanes = kVectorBytes / kSize;
    if (to.stride == kSize && from.stride == 0 && count >= kLanes) {
      const Simd<Bits<kSize>, kLanes> all = read<Bits<kSize>>(from.address);
      for (int i = 0; i < count; i += kLanes) write(to.at(smaller(i, count - kLanes)), all);
      return;
    }
  }
  int done = 0;
  if constexpr (kSize <= 2) {
    if (to.stride == kSize && from.stride == 2 * kSize) done = pick<kSize, 2>(to, from, count);
    if (to.stride == kSize && from.stride == 3 * kSize) done = pick<kSize, 3>(to, from, count);
    if (to.stride == kSize && from.stride == 4 * kSize) done = pick<kSize, 4>(to, from, count);
  }
  RESTRIDE_UNROLL_BY_4
  for (int i = done; i < count; ++i) write(to.at(i), read<Bits<kSize>>(from.at(i)));
}

inline constexpr int kStripsAtOnce = 8;

/// Copies rows of consecutive elements into neighbouring columns, of which `to` is the first.
/// `count` is at least kStripsAtOnce.
template <int kSize>
[[gnu::always_inline]] inline void transpose_strips(Strip to,
                                                    const std::array<uint64_t, kStripsAtOnce>& from,
                                                    int count) {
  using Rows = std::array<Simd<Bits<kSize>, kStripsAtOnce>, kStripsAtOnce>;
  RESTRIDE_NO_UNROLL
  for (int i = 0; i < count; i += kStripsAtOnce) {
    const int at = smaller(i, count - kStripsAtOnce);
    Rows rows{};
    RESTRIDE_UNROLL
    for (int r = 0; r < kStripsAtOnce; ++r)
      rows[r] = read<typename Rows::value_type>(from[r] + at * kSize);
    RESTRIDE_UNROLL
    for (int round = 0; round < 3; ++round) {
      const Rows old = rows;
      RESTRIDE_UNROLL
      for (int r = 0; r < 4; ++r) {
        rows[2 * r] = __builtin_shufflevector(old[r], old[r + 4], 0, 8, 1, 9, 2, 10, 3, 11);
        rows[2 * r + 1] = __builtin_shufflevector(old[r], old[r + 4], 4, 12, 5, 13, 6, 14, 7, 15);
      }
    }
    RESTRIDE_UNROLL
    for (int r = 0; r < kStripsAtOnce; ++r) write(to.at(at + r), rows[r]);
  }
}

inline constexpr int kSimdWords = 16;

/// Into a register's words, of which a value takes one, or four if it is wider than that.
template <int kSize>
[[gnu::always_inline]] inline void load_strip(uint32_t* words, Strip from, int count) {
  using Words = Simd<uint32_t, kSimdWords>;
  if constexpr (kSize <= 4) {
    if (from.stride == kSize && count >= kSimdWords) {
      for (int i = 0; i < count; i += kSimdWords) {
        const int at = smaller(i, count - kSimdWords);
        reinterpret_cast<Unaligned<Words>*>(words + at)->value = __builtin_convertvector(
            read<Simd<Bits<kSize>, kSimdWords>>(from.address + at * kSize), Words);
      }
      return;
    }
    for (int i = 0; i < count; ++i) words[i] = read<Bits<kSize>>(from.at(i));
  } else {
    for (int i = 0; i < count; ++i)
      *reinterpret_cast<Bits<kSize>*>(words + 4 * i) = read<Bits<kSize>>(from.at(i));
  }
}

template <int kSize>
[[gnu::always_inline]] inline void store_strip(Strip to, const uint32_t* words, int count) {
  using Words = Simd<uint32_t, kSimdWords>;
  if constexpr (kSize <= 4) {
    if (to.stride == kSize && count >= kSimdWords) {
      for (int i = 0; i < count; i += kSimdWords) {
        const int at = smaller(i, count - kSimdWords);
        write(to.address + at * kSize,
              __builtin_convertvector(reinterpret_cast<const Unaligned<Words>*>(words + at)->value,
                                      Simd<Bits<kSize>, kSimdWords>));
      }
      return;
    }
    for (int i = 0; i < count; ++i) write(to.at(i), static_cast<Bits<kSize>>(words[i]));
  } else {
    for (int i = 0; i < count; ++i)
      write(to.at(i), *reinterpret_cast<const Bits<kSize>*>(words + 4 * i));
  }
}

}  // namespace restride::gpu
