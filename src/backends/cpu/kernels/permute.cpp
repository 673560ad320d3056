// Transposes and byte shuffles in registers.

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/permute.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_SCALAR

void add_kernels(Kernels& /*kernels*/) {}

#else

namespace hn = hwy::HWY_NAMESPACE;
using BlockTag = hn::Full128<uint8_t>;

template <class D>
HWY_INLINE hn::Vec<D> load_bytes(D d, const void* address) {
  return hn::BitCast(
      d, hn::LoadU(hn::Repartition<uint8_t, D>(), static_cast<const uint8_t*>(address)));
}

template <class D>
constexpr size_t kBlocksIn = hn::MaxLanes(D()) * sizeof(hn::TFromD<D>) / kBlockBytes;

template <class D>
HWY_INLINE void store_bytes(hn::Vec<D> v, D /*d*/, std::byte* address) {
  const hn::Repartition<uint8_t, D> bytes;
  hn::StoreU(hn::BitCast(bytes, v), bytes, reinterpret_cast<uint8_t*>(address));
}

/// Stores block k of `v` at `dst + columns[k * kStride]`.
template <size_t kStride, class D>
HWY_INLINE void store_blocks(D d, hn::Vec<D> v, std::byte* dst, const int32_t* columns) {
  if constexpr (kBlocksIn<D> == 1) {
    store_bytes(v, d, dst + columns[0]);
  } else {
    const hn::Half<D> half;
    store_blocks<kStride>(half, hn::LowerHalf(half, v), dst, columns);
    store_blocks<kStride>(half, hn::UpperHalf(half, v), dst, columns + kBlocksIn<D> / 2 * kStride);
  }
}

/// Stores block k of all the vectors, joined, at `dst + columns[k * kStride]`.
template <size_t kStride, class D, size_t kBlocks>
HWY_INLINE void store_joined(D d, std::array<hn::Vec<D>, kBlocks> v, std::byte* dst,
                             const int32_t* columns) {
  HWY_UNROLL(2)
  for (size_t i = 0; i < kBlocks / 2; ++i) {
    const auto lower = hn::ConcatLowerLower(d, v[i + kBlocks / 2], v[i]);
    v[i + kBlocks / 2] = hn::ConcatUpperUpper(d, v[i + kBlocks / 2], v[i]);
    v[i] = lower;
  }
  HWY_UNROLL(2)
  for (size_t i = 0; i < kBlocks; i += 2) {
    if constexpr (kBlocks == 4) {
      const auto even = hn::OddEvenBlocks(hn::SwapAdjacentBlocks(v[i + 1]), v[i]);
      v[i + 1] = hn::OddEvenBlocks(v[i + 1], hn::SwapAdjacentBlocks(v[i]));
      v[i] = even;
    }
    store_bytes(v[i], d, dst + columns[i * kStride]);
    store_bytes(v[i + 1], d, dst + columns[(i + 1) * kStride]);
  }
}

/// Transposes the square in each 16-byte block of the kSide vectors, by log2(kSide) perfect
/// shuffles.
template <size_t kRounds, size_t kSide, class D>
HWY_INLINE void transpose_blocks(D d, std::array<hn::Vec<D>, kSide>& v) {
  if constexpr (kRounds > 0) {
    const std::array<hn::Vec<D>, kSide> before = v;
    HWY_UNROLL(8)
    for (size_t i = 0; i < kSide / 2; ++i) {
      v[2 * i] = hn::InterleaveLower(d, before[i], before[i + kSide / 2]);
      v[2 * i + 1] = hn::InterleaveUpper(d, before[i], before[i + kSide / 2]);
    }
    transpose_blocks<kRounds - 1>(d, v);
  }
}

template <size_t kGroups, class D>
HWY_INLINE void transpose_window(D d, const std::byte* src, const int64_t* rows, std::byte* dst,
                                 const int32_t* columns) {
  constexpr size_t kSide = kBlockBytes / sizeof(hn::TFromD<D>);
  std::array<std::array<hn::Vec<D>, kSide>, kGroups> v{};
  HWY_UNROLL(4)
  for (size_t g = 0; g < kGroups; ++g) {
    HWY_UNROLL(16)
    for (size_t i = 0; i < kSide; ++i) v[g][i] = load_bytes(d, src + rows[g * kSide + i]);
    transpose_blocks<std::countr_zero(kSide)>(d, v[g]);
  }
  HWY_UNROLL(16)
  for (size_t i = 0; i < kSide; ++i) {
    if constexpr (kGroups == 1) {
      store_blocks<kSide>(d, v[0][i], dst, columns + i);
    } else if constexpr (kGroups == 2) {
      store_joined<kSide>(d, std::array{v[0][i], v[1][i]}, dst, columns + i);
    } else {
      store_joined<kSide>(d, std::array{v[0][i], v[1][i], v[2][i], v[3][i]}, dst, columns + i);
    }
  }
}

/// For rows too few to fill a block: each block of the result holds two columns.
template <class D>
HWY_INLINE void transpose_half_window(D d, const std::byte* src, const int64_t* rows,
                                      std::byte* dst, const int32_t* columns) {
  constexpr size_t kRows = kHalfBlockBytes / sizeof(hn::TFromD<D>);
  std::array<hn::Vec<D>, kRows> v{};
  HWY_UNROLL(8)
  for (size_t i = 0; i < kRows; ++i) v[i] = load_bytes(d, src + rows[i]);
  transpose_blocks<std::countr_zero(kRows)>(d, v);
  HWY_UNROLL(8)
  for (size_t i = 0; i < kRows; ++i) {
    std::array<std::byte, kBlocksIn<D> * kBlockBytes> bytes;  // NOLINT(*-member-init)
    store_bytes(v[i], d, bytes.data());
    HWY_UNROLL(8)
    for (size_t half = 0; half < 2 * kBlocksIn<D>; ++half) {
      std::memcpy(dst + columns[half / 2 * 2 * kRows + 2 * i + half % 2],
                  &bytes[half * kHalfBlockBytes], kHalfBlockBytes);
    }
  }
}

template <class T, size_t kWindowBytes, size_t kStoreBytes>
HWY_NOINLINE void transpose_windows(std::byte* dst, const std::byte* src, const Transpose& table,
                                    PrefetchPipeline& pipeline) {
  constexpr size_t kRows = kStoreBytes / sizeof(T);
  constexpr size_t kColumns = kWindowBytes / sizeof(T);
  // Blocks of a line's worth of rows and 64 columns finish their cache lines on both sides while
  // those are still in the L1 cache.
  constexpr size_t kBlockRows = kLineBytes / sizeof(T);
  constexpr size_t kBlockWindows = 64 / kColumns;
  const std::span<const int64_t> windows = table.windows;
  const std::span<const int64_t> rows = table.rows;
  const int32_t* const columns = table.columns.data();
  for (size_t row = 0; row < rows.size(); row += kBlockRows) {
    for (size_t window = 0; window < windows.size(); window += kBlockWindows) {
      const size_t end_window = std::min(window + kBlockWindows, windows.size());
      for (size_t next = row; next < std::min(row + kBlockRows, rows.size()); next += kRows) {
        // The last group steps back to stay whole, and writes a few units again.
        const size_t first = std::min(next, rows.size() - kRows);
        for (size_t w = window; w < end_window; ++w) {
          pipeline.advance(kRows * kWindowBytes);
          const hn::CappedTag<T, kColumns> d;
          std::byte* const out = dst + first * sizeof(T);
          if constexpr (kStoreBytes == kHalfBlockBytes) {
            transpose_half_window(d, src + windows[w], &rows[first], out, columns + w * kColumns);
          } else {
            transpose_window<kStoreBytes / kBlockBytes>(d, src + windows[w], &rows[first], out,
                                                        columns + w * kColumns);
          }
        }
      }
    }
  }
}

template <class T, size_t kWindowBytes = HWY_MAX_BYTES>
void transpose_units(std::byte* dst, const std::byte* src, const Transpose& table,
                     PrefetchPipeline& pipeline) {
  if (table.window_bytes != kWindowBytes) {
    if constexpr (kWindowBytes > kBlockBytes)
      transpose_units<T, kWindowBytes / 2>(dst, src, table, pipeline);
  } else if (table.store_bytes == kHalfBlockBytes) {
    if constexpr (sizeof(T) <= 2)
      transpose_windows<T, kWindowBytes, kHalfBlockBytes>(dst, src, table, pipeline);
  } else if (table.store_bytes == kBlockBytes) {
    transpose_windows<T, kWindowBytes, kBlockBytes>(dst, src, table, pipeline);
  } else {
    transpose_windows<T, kWindowBytes, kWindowBytes>(dst, src, table, pipeline);
  }
}

void transpose(std::byte* dst, const std::byte* src, const Transpose& table,
               PrefetchPipeline& pipeline) {
  constexpr std::array<MoveFn<Transpose>, 4> kByUnit = {
      transpose_units<uint8_t>, transpose_units<uint16_t>, transpose_units<uint32_t>,
      transpose_units<uint64_t>};
  kByUnit[std::countr_zero(static_cast<uint64_t>(table.unit_bytes))](dst, src, table, pipeline);
}

/// Blocks that lie `step` apart, in one vector.
template <class D>
HWY_INLINE hn::Vec<D> load_spaced(D d, const std::byte* address, int64_t step) {
  if constexpr (kBlocksIn<D> == 1) {
    return load_bytes(d, address);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_spaced(half, address + int64_t{kBlocksIn<D> / 2} * step, step),
                       load_spaced(half, address, step));
  }
}

template <class D>
HWY_INLINE void store_spaced(hn::Vec<D> v, D d, std::byte* address, int64_t step) {
  if (kBlocksIn<D> == 1 || step == kBlockBytes) {
    store_bytes(v, d, address);
  } else if constexpr (kBlocksIn<D> > 1) {
    const hn::Half<D> half;
    store_spaced(hn::LowerHalf(half, v), half, address, step);
    store_spaced(hn::UpperHalf(half, v), half, address + int64_t{kBlocksIn<D> / 2} * step, step);
  }
}

/// Builds `count` vectors of blocks.
template <size_t kTerms, bool kKeeps, class D>
HWY_INLINE void shuffle_vectors(D d, std::byte* dst, const std::byte* src, const Shuffle& table,
                                int64_t count) {
  std::array<const std::byte*, kTerms> sources;  // NOLINT(*-member-init)
  std::array<hn::Vec<D>, kTerms> picks{};
  HWY_UNROLL(16)
  for (size_t t = 0; t < kTerms; ++t) {
    sources[t] = src + table.terms[t].offset;
    picks[t] = hn::LoadDup128(d, table.terms[t].picks.data());
  }
  const auto keep = hn::LoadDup128(d, table.keep.data());
  const Offsets step = table.step;
  constexpr auto kBlocks = static_cast<int64_t>(kBlocksIn<D>);
  for (Offsets at; count > 0; --count, at.src += kBlocks * step.src, at.dst += kBlocks * step.dst) {
    auto blocks = kKeeps ? hn::And(load_spaced(d, dst + at.dst, step.dst), keep) : hn::Zero(d);
    HWY_UNROLL(16)
    for (size_t t = 0; t < kTerms; ++t) {
      blocks = hn::Or(
          blocks, hn::TableLookupBytesOr0(load_spaced(d, sources[t] + at.src, step.src), picks[t]));
    }
    store_spaced(blocks, d, dst + at.dst, step.dst);
  }
}

template <size_t kTerms, bool kKeeps>
void shuffle_terms(std::byte* dst, const std::byte* src, const Shuffle& table,
                   PrefetchPipeline& pipeline) {
  using Wide = hn::CappedTag<uint8_t, 32>;  // each further block is one more insert
  constexpr auto kBlocks = static_cast<int64_t>(kBlocksIn<Wide>);
  constexpr int64_t kBatch = 64;
  for (const Shuffle::Series series : table.series) {
    for (int64_t done = 0; done < series.count; done += kBatch) {
      const int64_t batch = std::min(kBatch, series.count - done);
      std::byte* to = dst + series.origin.dst + done * table.step.dst;
      const std::byte* from = src + series.origin.src + done * table.step.src;
      pipeline.advance(batch * kBlockBytes);
      shuffle_vectors<kTerms, kKeeps>(Wide(), to, from, table, batch / kBlocks);
      if (batch % kBlocks == 0) continue;
      shuffle_vectors<kTerms, kKeeps>(BlockTag(), to + (batch - 1) * table.step.dst,
                                      from + (batch - 1) * table.step.src, table, 1);
    }
  }
}

template <size_t... kIndex>
constexpr auto shuffle_table(std::index_sequence<kIndex...> /*indices*/) {
  return std::array<MoveFn<Shuffle>, sizeof...(kIndex)>{
      shuffle_terms<kIndex / 2 + 1, kIndex % 2 == 1>...};
}

void shuffle(std::byte* dst, const std::byte* src, const Shuffle& table,
             PrefetchPipeline& pipeline) {
  static constexpr auto kByTerms = shuffle_table(std::make_index_sequence<2 * kBlockBytes>());
  const size_t keeps = table.keep == Shuffle::Mask{} ? 0 : 1;
  kByTerms[2 * (table.terms.size() - 1) + keeps](dst, src, table, pipeline);
}

void add_kernels(Kernels& kernels) {
  kernels.transpose = transpose;
  kernels.shuffle = shuffle;
}

#endif

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_permute_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
