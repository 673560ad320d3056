#pragma once

// Loads and stores of vectors, whose elements stay packed in 32-bit words. Every array index here
// is a constant once loops are unrolled, so the arrays live in registers.

#include <array>
#include <bit>
#include <cstdint>

#include "backends/gpu/kernels/table.h"
#include "core/numbers/extremes.h"
#include "gpu_platform.h"

namespace restride::gpu {

template <int kBytes>
struct alignas(kBytes < kVectorBytes ? kBytes : kVectorBytes) alignas(4) Packed {
  static constexpr int kWords = (kBytes + 3) / 4;

  std::array<uint32_t, kWords> words;

  /// One below 4 bytes has garbage above it.
  template <int kSize>
  Packed<kSize> element(int index) const {
    Packed<kSize> result{};
    RESTRIDE_UNROLL
    for (int w = 0; w < result.kWords; ++w) {
      result.words[w] = words[index * kSize / 4 + w] >> (index * kSize % 4 * 8);
    }
    return result;
  }

  /// The element's bits are still 0, and `value` has no garbage.
  template <int kSize>
  void set(int index, const Packed<kSize>& value) {
    RESTRIDE_UNROLL
    for (int w = 0; w < value.kWords; ++w) {
      words[index * kSize / 4 + w] |= value.words[w] << (index * kSize % 4 * 8);
    }
  }
};

using Chunk = Packed<kVectorBytes>;

template <int kBytes>
Packed<kBytes> load_aligned(const uint8_t* at) {
  if constexpr (kBytes == 1) return {{*at}};
  if constexpr (kBytes == 2) return {{*reinterpret_cast<const uint16_t*>(at)}};
  if constexpr (kBytes >= 4) return *reinterpret_cast<const Packed<kBytes>*>(at);
}

template <int kBytes>
void store_aligned(uint8_t* at, const Packed<kBytes>& value) {
  if constexpr (kBytes == 1) *at = static_cast<uint8_t>(value.words[0]);
  if constexpr (kBytes == 2) *reinterpret_cast<uint16_t*>(at) = value.words[0];
  if constexpr (kBytes >= 4) *reinterpret_cast<Packed<kBytes>*>(at) = value;
}

/// The 16 bytes of two chunks from `shift % 16` on.
inline Chunk shifted(const Chunk& low, const Chunk& high, uint32_t shift) {
  const auto word = [&](int i) { return i < 4 ? low.words[i] : high.words[i - 4]; };
  std::array<uint32_t, 6> window{};
  RESTRIDE_UNROLL
  for (int i = 0; i < 6; ++i) window[i] = (shift & 8) != 0 ? word(i + 2) : word(i);
  RESTRIDE_UNROLL
  for (int i = 0; i < 5; ++i) window[i] = (shift & 4) != 0 ? window[i + 1] : window[i];
  Chunk result{};
  RESTRIDE_UNROLL
  for (int i = 0; i < 4; ++i) result.words[i] = funnel_shift(window[i], window[i + 1], shift * 8);
  return result;
}

/// Writes only bytes [first, end) of an aligned vector.
template <int kBytes>
void store_partial(uint8_t* at, const Packed<kBytes>& value, int first, int end) {
  RESTRIDE_NO_UNROLL
  while (first < end) {
    uint32_t word = value.words[0];
    RESTRIDE_UNROLL
    for (int w = 1; w < value.kWords; ++w) word = first >= 4 * w ? value.words[w] : word;
    word >>= (first & 3) * 8;
    const int room = end - first;
    const int size = (first & 1) != 0 || room < 2 ? 1 : ((first & 2) != 0 || room < 4 ? 2 : 4);
    if (size == 1) store_aligned<1>(at + first, {{word}});
    if (size == 2) store_aligned<2>(at + first, {{word}});
    if (size == 4) store_aligned<4>(at + first, {{word}});
    first += size;
  }
}

/// The place of a vector, of which only the lanes [first, end) exist. There is at least one.
struct Span {
  uint64_t address;
  int64_t lane_stride;
  int first;
  int end;
};

/// A vector on its way. Loads have no branch and the shift waits for `packed`, so that a thread has
/// all its loads in flight at once. Lanes that do not exist get garbage.
template <int kSize, int kLanes, Access kAccess>
class Fetched {
 public:
  static constexpr int kBytes = kSize * kLanes;

  void fetch(const Span& span) {
    if constexpr (kAccess == Access::kAligned) {
      loaded_ = load_aligned<kBytes>(global(span.address));
    } else if constexpr (kAccess == Access::kShifted) {
      fetch_around(span);
    } else {
      fetch_elements(span);
    }
  }

  Packed<kBytes> packed() const {
    if constexpr (kAccess == Access::kShifted) {
      Packed<kBytes> result{};
      RESTRIDE_UNROLL
      for (int c = 0; c < kBytes / kVectorBytes; ++c) {
        result.set(c, shifted(loaded_.template element<kVectorBytes>(c),
                              loaded_.template element<kVectorBytes>(c + 1), shift_));
      }
      return result;
    } else {
      return loaded_;
    }
  }

 private:
  /// Reads only chunks that hold a wanted byte, so it never leaves the tensor's pages.
  void fetch_around(const Span& span) {
    shift_ = static_cast<uint32_t>(span.address) % kVectorBytes;
    const uint64_t last = span.address + (span.end * kSize - 1);
    const auto load = [&](int c, uint64_t within) {
      Chunk chunk{};
      load_with_line(within & ~uint64_t{kVectorBytes - 1}, chunk.words);
      loaded_.set(c, chunk);
    };
    RESTRIDE_UNROLL
    for (int c = 0; c < kBytes / kVectorBytes; ++c) {
      load(c, span.address +
                  smaller(larger(c * kVectorBytes, span.first * kSize), span.end * kSize - 1));
    }
    load(kBytes / kVectorBytes, last);
  }

  void fetch_elements(const Span& span) {
    RESTRIDE_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const int lane =
          kAccess == Access::kBroadcast ? 0 : smaller(larger(i, span.first), span.end - 1);
      const uint8_t* const at = global(span.address + lane * span.lane_stride);
      if constexpr (kAccess == Access::kUnaligned) {
        RESTRIDE_UNROLL
        for (int b = 0; b < kSize; ++b) loaded_.set(i * kSize + b, load_aligned<1>(at + b));
      } else {
        loaded_.set(i, load_aligned<kSize>(at));
      }
    }
  }

  Packed<kAccess == Access::kShifted ? kBytes + kVectorBytes : kBytes> loaded_{};
  uint32_t shift_ = 0;
};

template <int kSize, Access kAccess, int kBytes>
void store_vector(const Span& span, const Packed<kBytes>& value) {
  if constexpr (kAccess == Access::kAligned || kAccess == Access::kShifted) {
    if (kAccess == Access::kAligned || span.end - span.first == kBytes / kSize) {
      store_aligned(global(span.address), value);
    } else {
      store_partial(global(span.address), value, span.first * kSize, span.end * kSize);
    }
  } else {
    constexpr int kUnit = kAccess == Access::kUnaligned ? 1 : kSize;
    RESTRIDE_UNROLL
    for (int i = 0; i < kBytes / kUnit; ++i) {
      const int lane = i * kUnit / kSize;
      if (lane < span.first || lane >= span.end) continue;
      store_aligned(global(span.address + lane * span.lane_stride + i * kUnit % kSize),
                    value.template element<kUnit>(i));
    }
  }
}

/// The `kCount` vectors that a thread handles at a time. One stands for any number of equal ones.
template <int kBytes, size_t kCount>
using Batch = std::array<Packed<kBytes>, kCount>;

template <class Vector, size_t kCount>
auto arrived(const std::array<Vector, kCount>& fetched) {
  Batch<Vector::kBytes, kCount> batch{};
  RESTRIDE_UNROLL
  for (size_t u = 0; u < kCount; ++u) batch[u] = fetched[u].packed();
  return batch;
}

}  // namespace restride::gpu
