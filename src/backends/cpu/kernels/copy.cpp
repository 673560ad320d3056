// Runs of bytes, through the cache or past it.

#include <algorithm>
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
                                  Prefetcher& shared) {
  // Locals, because a store of bytes could change anything that the compiler sees by reference.
  Prefetcher prefetcher = shared;
  const int64_t bytes = runs.bytes;
  const int64_t count = runs.count;
  const Offsets step = runs.step;
  constexpr int64_t kBatch = std::min<int64_t>(kPaceBytes / kBytes, 64);
  for (const Offsets origin : runs.origins) {
    int64_t from = origin.src;
    int64_t to = origin.dst;
    for (int64_t left = count; left > 0; left -= kBatch) {
      const int64_t batch = left < kBatch ? left : kBatch;
      prefetcher.advance(batch * bytes);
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
  shared = prefetcher;
}

HWY_INLINE void stream_line(std::byte* dst, const std::byte* src) {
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

template <bool kStream>
HWY_INLINE void move_line(std::byte* dst, const std::byte* src) {
  if constexpr (kStream) {
    stream_line(dst, src);
  } else {
    move_fixed<kLineBytes>(dst, src);
  }
}

/// Runs of a line or more. The body's stores are aligned; a line is either streamed whole or not
/// at all, because mixing the two kinds of store flushes it.
template <bool kStream>
HWY_NOINLINE void move_long_runs(std::byte* dst, const std::byte* src, const Runs& runs,
                                 Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  const int64_t bytes = runs.bytes;
  const int64_t count = runs.count;
  const Offsets step = runs.step;
  for (const Offsets origin : runs.origins) {
    for (int64_t i = 0; i < count; ++i) {
      const std::byte* from = src + origin.src + i * step.src;
      std::byte* to = dst + origin.dst + i * step.dst;
      auto done = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLineBytes);
      if (done > 0) kStream ? move_under_a_line(to, from, done) : move_fixed<kLineBytes>(to, from);
      int64_t paced = 0;
      for (; done + kPaceBytes <= bytes; done += kPaceBytes, paced += kPaceBytes) {
        prefetcher.advance(kPaceBytes);
        for (int64_t j = 0; j < kPaceBytes; j += kLineBytes) {
          move_line<kStream>(to + done + j, from + done + j);
        }
      }
      prefetcher.advance(bytes - paced);
      for (; done + kLineBytes <= bytes; done += kLineBytes)
        move_line<kStream>(to + done, from + done);
      if (done == bytes) continue;
      if constexpr (kStream) {
        move_under_a_line(to + done, from + done, bytes - done);
      } else {
        move_fixed<kLineBytes>(to + bytes - kLineBytes, from + bytes - kLineBytes);
      }
    }
  }
  shared = prefetcher;
}

template <int64_t kBytes = 1>
void copy_runs(std::byte* dst, const std::byte* src, const Runs& runs, Prefetcher& prefetcher) {
  if constexpr (kBytes > kLineBytes) {
    move_long_runs<false>(dst, src, runs, prefetcher);
  } else if (runs.bytes == kBytes) {
    copy_short_runs<kBytes, true>(dst, src, runs, prefetcher);
  } else if (runs.bytes < 2 * kBytes) {
    copy_short_runs<kBytes, false>(dst, src, runs, prefetcher);
  } else {
    copy_runs<2 * kBytes>(dst, src, runs, prefetcher);
  }
}

void stream_runs(std::byte* dst, const std::byte* src, const Runs& runs, Prefetcher& prefetcher) {
  if (runs.bytes < 2 * kLineBytes) {
    copy_runs(dst, src, runs, prefetcher);
  } else {
    move_long_runs<true>(dst, src, runs, prefetcher);
  }
}

void fence() { hwy::FlushStream(); }

void add_kernels(Kernels& kernels) {
  kernels.vector_bytes = kVectorBytes;
  kernels.copy_runs = copy_runs<>;
  kernels.stream_runs = stream_runs;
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
