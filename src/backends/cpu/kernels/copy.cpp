// Runs of bytes, through the cache or past it.

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/copy.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kVectorBytes = HWY_TARGET == HWY_SCALAR ? 8 : HWY_MAX_BYTES;
/// How much to move between two rounds of prefetches.
constexpr int64_t kPaceBytes = 256;

template <int64_t kBytes>
HWY_INLINE void move_fixed(std::byte* dst, const std::byte* src) {
  if constexpr (kBytes > kVectorBytes) {
    move_fixed<kBytes / 2>(dst, src);
    move_fixed<kBytes / 2>(dst + kBytes / 2, src + kBytes / 2);
  } else if constexpr (kBytes <= 16) {
    std::memcpy(dst, src, kBytes);
  } else {
    const hn::CappedTag<uint8_t, kBytes> d;
    hn::StoreU(hn::LoadU(d, reinterpret_cast<const uint8_t*>(src)), d,
               reinterpret_cast<uint8_t*>(dst));
  }
}

/// Any length from kBytes to twice that, as two moves that may overlap.
template <int64_t kBytes>
HWY_INLINE void move_both_ends(std::byte* dst, const std::byte* src, int64_t bytes) {
  move_fixed<kBytes>(dst, src);
  move_fixed<kBytes>(dst + bytes - kBytes, src + bytes - kBytes);
}

HWY_INLINE void move_under_a_line(std::byte* dst, const std::byte* src, int64_t bytes) {
  if (bytes >= 32) {
    move_both_ends<32>(dst, src, bytes);
  } else if (bytes >= 16) {
    move_both_ends<16>(dst, src, bytes);
  } else if (bytes >= 8) {
    move_both_ends<8>(dst, src, bytes);
  } else if (bytes >= 4) {
    move_both_ends<4>(dst, src, bytes);
  } else if (bytes >= 2) {
    move_both_ends<2>(dst, src, bytes);
  } else if (bytes == 1) {
    *dst = *src;
  }
}

template <int64_t kBytes, bool kExact>
HWY_NOINLINE void copy_short_runs(std::byte* dst, const std::byte* src, const Runs& runs,
                                  PrefetchPipeline& pipeline) {
  // Locals, because a store of bytes could change anything that the compiler sees by reference.
  const int64_t bytes = runs.bytes;
  const int64_t count = runs.count;
  const Offsets step = runs.step;
  constexpr int64_t kBatch = std::min<int64_t>(kPaceBytes / kBytes, 64);
  for (const Offsets origin : runs.origins) {
    int64_t from = origin.src;
    int64_t to = origin.dst;
    for (int64_t left = count; left > 0; left -= kBatch) {
      const int64_t batch = left < kBatch ? left : kBatch;
      pipeline.advance(batch * bytes);
      HWY_UNROLL(4)
      for (int64_t i = 0; i < batch; ++i, from += step.src, to += step.dst) {
        if constexpr (kExact) {
          move_fixed<kBytes>(dst + to, src + from);
        } else {
          move_both_ends<kBytes>(dst + to, src + from, bytes);
        }
      }
    }
  }
}

HWY_INLINE void store_line_nt(std::byte* dst, const std::byte* src) {
#if HWY_TARGET == HWY_SCALAR
  std::memcpy(dst, src, kLineBytes);
#else
  const hn::ScalableTag<uint8_t> d;
  for (int64_t i = 0; i < kLineBytes; i += kVectorBytes) {
    hn::Stream(hn::LoadU(d, reinterpret_cast<const uint8_t*>(src + i)), d,
               reinterpret_cast<uint8_t*>(dst + i));
  }
#endif
}

template <bool kNonTemporal>
HWY_INLINE void move_line(std::byte* dst, const std::byte* src) {
  if constexpr (kNonTemporal) {
    store_line_nt(dst, src);
  } else {
    move_fixed<kLineBytes>(dst, src);
  }
}

/// Runs of a line or more. The body's stores are aligned; a line is either stored past the cache
/// whole, or not at all, because mixing the two kinds of store flushes it.
template <bool kNonTemporal>
HWY_NOINLINE void move_long_runs(std::byte* dst, const std::byte* src, const Runs& runs,
                                 PrefetchPipeline& pipeline) {
  const int64_t bytes = runs.bytes;
  const int64_t count = runs.count;
  const Offsets step = runs.step;
  for (const Offsets origin : runs.origins) {
    for (int64_t i = 0; i < count; ++i) {
      const std::byte* from = src + origin.src + i * step.src;
      std::byte* to = dst + origin.dst + i * step.dst;
      auto done = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLineBytes);
      if (done > 0)
        kNonTemporal ? move_under_a_line(to, from, done) : move_fixed<kLineBytes>(to, from);
      int64_t paced = 0;
      for (; done + kPaceBytes <= bytes; done += kPaceBytes, paced += kPaceBytes) {
        pipeline.advance(kPaceBytes);
        for (int64_t j = 0; j < kPaceBytes; j += kLineBytes) {
          move_line<kNonTemporal>(to + done + j, from + done + j);
        }
      }
      pipeline.advance(bytes - paced);
      for (; done + kLineBytes <= bytes; done += kLineBytes)
        move_line<kNonTemporal>(to + done, from + done);
      if (done == bytes) continue;
      if constexpr (kNonTemporal) {
        move_under_a_line(to + done, from + done, bytes - done);
      } else {
        move_fixed<kLineBytes>(to + bytes - kLineBytes, from + bytes - kLineBytes);
      }
    }
  }
}

template <int64_t kBytes = 1>
void copy_runs(std::byte* dst, const std::byte* src, const Runs& runs, PrefetchPipeline& pipeline) {
  if constexpr (kBytes > kLineBytes) {
    move_long_runs<false>(dst, src, runs, pipeline);
  } else if (runs.bytes == kBytes) {
    copy_short_runs<kBytes, true>(dst, src, runs, pipeline);
  } else if (runs.bytes < 2 * kBytes) {
    copy_short_runs<kBytes, false>(dst, src, runs, pipeline);
  } else {
    copy_runs<2 * kBytes>(dst, src, runs, pipeline);
  }
}

void copy_runs_nt(std::byte* dst, const std::byte* src, const Runs& runs,
                  PrefetchPipeline& pipeline) {
  if (runs.bytes < 2 * kLineBytes) {
    copy_runs(dst, src, runs, pipeline);
  } else {
    move_long_runs<true>(dst, src, runs, pipeline);
  }
}

/// Into the L1 cache, although that cannot hold two tiles: AMD's processors drop most prefetches
/// into L2 when memory is busy, and Intel's do as well with either.
HWY_INLINE void prefetch(int64_t address) { __builtin_prefetch(std::bit_cast<void*>(address)); }

HWY_INLINE void fetch_lines(LineFetch fetch) {
  if (fetch.copy != nullptr) {
    for (int64_t i = 0; i < fetch.lines; ++i) {
      prefetch(fetch.address + fetch.offsets[i + LineFetch::kCopyLead] + kLineBytes - 1);
      move_fixed<kLineBytes>(fetch.copy + i * kLineBytes,
                             std::bit_cast<const std::byte*>(fetch.address + fetch.offsets[i]));
    }
    return;
  }
  int64_t i = 0;
  for (; i + 4 <= fetch.lines; i += 4) {
    for (int64_t j = 0; j < 4; ++j) prefetch(fetch.address + fetch.offsets[i + j]);
  }
  for (; i < fetch.lines; ++i) prefetch(fetch.address + fetch.offsets[i]);
}

/// The line's first `carried_bytes` come from `carry`.
HWY_INLINE void store_joined_line_nt(std::byte* dst, const std::byte* src, const std::byte* carry,
                                     int64_t carried_bytes) {
#if HWY_TARGET == HWY_SCALAR
  std::memcpy(dst, src, kLineBytes);
  std::memcpy(dst, carry, carried_bytes);
#else
  const hn::ScalableTag<int8_t> d;
  const auto bound = hn::Set(d, static_cast<int8_t>(carried_bytes));
  for (int64_t i = 0; i < kLineBytes; i += kVectorBytes) {
    const auto joined = hn::IfThenElse(hn::Iota(d, static_cast<int8_t>(i)) < bound,
                                       hn::Load(d, reinterpret_cast<const int8_t*>(carry + i)),
                                       hn::LoadU(d, reinterpret_cast<const int8_t*>(src + i)));
    hn::Stream(joined, d, reinterpret_cast<int8_t*>(dst + i));
  }
#endif
}

HWY_INLINE void store_lines_nt(LineRun run) {
  const int64_t bytes = run.lines * kLineBytes;
  int64_t done = 0;
  if (run.start > 0) {
    store_joined_line_nt(run.to, run.from, run.carry, run.start);
    done = kLineBytes;
  } else if (run.start < 0) {
    move_under_a_line(run.to + run.start, run.from + run.start, -run.start);
  }
  HWY_UNROLL(2)
  for (; done < bytes; done += kLineBytes) store_line_nt(run.to + done, run.from + done);
  if (run.carry != nullptr) move_fixed<kLineBytes>(run.carry, run.from + bytes);
}

/// Does one stroke's share. It runs on to the end of an item that is nearly done, and the next
/// stroke does that much less.
template <auto kWork, class Item>
HWY_INLINE void work_off(LineQueue<Item>& queue) {
  Item* item = queue.items.data();
  Item* const end = item + queue.items.size();
  int64_t due = queue.due + queue.per_stroke;
  while (due > 0 && item != end) {
    Item piece = *item;
    if (piece.lines > due + 8) {
      piece.lines = due;
      item->skip(due);
    } else {
      ++item;
    }
    due -= piece.lines;
    kWork(piece);
  }
  queue.items = {item, end};
  queue.due = due;
}

void stroke(PrefetchPipeline& pipeline) {
  work_off<fetch_lines>(pipeline.fetches);
  work_off<store_lines_nt>(pipeline.writes);
}

void store_whole_lines_nt(std::byte* dst, const std::byte* src, int64_t src_step, int64_t lines) {
  for (int64_t i = 0; i < lines; ++i) store_line_nt(dst + i * kLineBytes, src + i * src_step);
}

void fence() { hwy::FlushStream(); }

void add_kernels(Kernels& kernels) {
  kernels.vector_bytes = kVectorBytes;
  kernels.copy_runs = copy_runs<>;
  kernels.copy_runs_nt = copy_runs_nt;
  kernels.store_whole_lines_nt = store_whole_lines_nt;
  kernels.stroke = stroke;
  kernels.fence = fence;
}

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_copy_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
