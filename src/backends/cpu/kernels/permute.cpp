// Transposes and byte shuffles in registers.

#include <algorithm>
#include <bit>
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

/// Stores block k of `v` at `dst + columns[k * kStride]`.
template <size_t kStride, class D>
HWY_INLINE void store_blocks(D d, hn::Vec<D> v, std::byte* dst, const int32_t* columns) {
  constexpr size_t kBlocks = hn::MaxLanes(D()) * sizeof(hn::TFromD<D>) / kBlockBytes;
  if constexpr (kBlocks == 1) {
    hn::StoreU(hn::BitCast(BlockTag(), v), BlockTag(),
               reinterpret_cast<uint8_t*>(dst + columns[0]));
  } else {
    const hn::Half<D> half;
    store_blocks<kStride>(half, hn::LowerHalf(half, v), dst, columns);
    store_blocks<kStride>(half, hn::UpperHalf(half, v), dst, columns + kBlocks / 2 * kStride);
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

template <class T, size_t kWindowBytes>
HWY_NOINLINE void transpose_windows(std::byte* dst, const std::byte* src, const Transpose& table,
                                    Prefetcher& shared) {
  using D = hn::CappedTag<T, kWindowBytes / sizeof(T)>;
  constexpr size_t kSide = kBlockBytes / sizeof(T);
  Prefetcher prefetcher = shared;
  const std::span<const int64_t> windows = table.windows;
  const size_t num_rows = table.rows.size();
  for (size_t next = 0; next < num_rows; next += kSide) {
    // The last group steps back to stay whole, and writes a few units again.
    const size_t first = next + kSide <= num_rows ? next : num_rows - kSide;
    std::array<int64_t, kSide> rows;  // NOLINT(*-member-init)
    std::copy_n(table.rows.data() + first, kSide, rows.data());
    std::byte* out = dst + first * sizeof(T);
    const int32_t* columns = table.columns.data();
    for (const int64_t window : windows) {
      prefetcher.advance(kSide * kWindowBytes);
      std::array<hn::Vec<D>, kSide> v;  // NOLINT(*-member-init)
      HWY_UNROLL(16)
      for (size_t i = 0; i < kSide; ++i) v[i] = load_bytes(D(), src + (rows[i] + window));
      transpose_blocks<std::countr_zero(kSide)>(D(), v);
      HWY_UNROLL(16)
      for (size_t i = 0; i < kSide; ++i) store_blocks<kSide>(D(), v[i], out, columns + i);
      columns += kWindowBytes / sizeof(T);
    }
  }
  shared = prefetcher;
}

template <class T, size_t kWindowBytes = HWY_MAX_BYTES>
void transpose_units(std::byte* dst, const std::byte* src, const Transpose& table,
                     Prefetcher& prefetcher) {
  if (table.window_bytes == kWindowBytes) {
    transpose_windows<T, kWindowBytes>(dst, src, table, prefetcher);
  } else if constexpr (kWindowBytes > kBlockBytes) {
    transpose_units<T, kWindowBytes / 2>(dst, src, table, prefetcher);
  }
}

void transpose(std::byte* dst, const std::byte* src, const Transpose& table,
               Prefetcher& prefetcher) {
  constexpr std::array<MoveFn<Transpose>, 4> kByUnit = {
      transpose_units<uint8_t>, transpose_units<uint16_t>, transpose_units<uint32_t>,
      transpose_units<uint64_t>};
  kByUnit[std::countr_zero(static_cast<uint64_t>(table.unit_bytes))](dst, src, table, prefetcher);
}

template <size_t kTerms, bool kKeeps>
void shuffle_terms(std::byte* dst, const std::byte* src, const Shuffle& table, Prefetcher& shared) {
  constexpr int64_t kBatch = 16;
  const BlockTag d;
  Prefetcher prefetcher = shared;
  std::array<int64_t, kTerms> offsets;          // NOLINT(*-member-init)
  std::array<hn::Vec<BlockTag>, kTerms> picks;  // NOLINT(*-member-init)
  HWY_UNROLL(16)
  for (size_t t = 0; t < kTerms; ++t) {
    offsets[t] = table.terms[t].offset;
    picks[t] = load_bytes(d, table.terms[t].picks.data());
  }
  const auto keep = load_bytes(d, table.keep.data());
  const Offsets step = table.step;
  for (const Shuffle::Series series : table.series) {
    Offsets at = series.origin;
    for (int64_t left = series.count; left > 0; left -= kBatch) {
      const int64_t batch = left < kBatch ? left : kBatch;
      prefetcher.advance(batch * kBlockBytes);
      for (int64_t i = 0; i < batch; ++i, at.src += step.src, at.dst += step.dst) {
        auto block = kKeeps ? hn::And(load_bytes(d, dst + at.dst), keep) : hn::Zero(d);
        HWY_UNROLL(16)
        for (size_t t = 0; t < kTerms; ++t) {
          const auto loaded = load_bytes(d, src + (at.src + offsets[t]));
          block = hn::Or(block, hn::TableLookupBytesOr0(loaded, picks[t]));
        }
        hn::StoreU(block, d, reinterpret_cast<uint8_t*>(dst + at.dst));
      }
    }
  }
  shared = prefetcher;
}

template <size_t... kIndex>
constexpr auto shuffle_table(std::index_sequence<kIndex...> /*indices*/) {
  return std::array<MoveFn<Shuffle>, sizeof...(kIndex)>{
      shuffle_terms<kIndex / 2 + 1, kIndex % 2 == 1>...};
}

void shuffle(std::byte* dst, const std::byte* src, const Shuffle& table, Prefetcher& prefetcher) {
  static constexpr auto kByTerms = shuffle_table(std::make_index_sequence<2 * kBlockBytes>());
  const size_t keeps = table.keep == Shuffle::Mask{} ? 0 : 1;
  kByTerms[2 * (table.terms.size() - 1) + keeps](dst, src, table, prefetcher);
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
