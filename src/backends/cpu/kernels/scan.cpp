// Running sums of integers. They wrap.

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/scan.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// Each step adds the lanes from twice as far before. Only one addition depends on the last vector.
template <class T>
void scan_as(T* out, const T* in, int64_t count, T carry, bool is_inclusive) {
  const hn::ScalableTag<T> tag;
  const hn::RebindToSigned<decltype(tag)> places;
  constexpr int64_t kLanes = hn::MaxLanes(hn::ScalableTag<T>());
  const auto lane = hn::Iota(places, 0);
  auto carries = hn::Set(tag, carry);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto terms = hn::LoadU(tag, in + i);
    auto sums = terms;
    for (int away = 1; away < kLanes; away *= 2) {
      const auto from = hn::Max(lane - hn::Set(places, away), hn::Zero(places));
      sums = sums + hn::IfThenZeroElse(hn::FirstN(tag, away),
                                       hn::TableLookupLanes(sums, hn::IndicesFromVec(tag, from)));
    }
    hn::StoreU(carries + (is_inclusive ? sums : sums - terms), tag, out + i);
    carries =
        carries + hn::TableLookupLanes(sums, hn::IndicesFromVec(tag, hn::Set(places, kLanes - 1)));
  }
  for (carry = hn::GetLane(carries); i < count; ++i) {
    const T term = in[i];
    out[i] = is_inclusive ? carry + term : carry;
    carry += term;
  }
}

void scan(void* out, const void* in, int64_t count, int64_t carry, bool is_wide,
          bool is_inclusive) {
  if (is_wide) {
    scan_as<uint64_t>(static_cast<uint64_t*>(out), static_cast<const uint64_t*>(in), count, carry,
                      is_inclusive);
  } else {
    scan_as<uint32_t>(static_cast<uint32_t*>(out), static_cast<const uint32_t*>(in), count, carry,
                      is_inclusive);
  }
}

// The compiler vectorizes these two.

template <class T>
int64_t sum_as(const T* in, int64_t count) {
  T total = 0;
  for (int64_t i = 0; i < count; ++i) total += in[i];
  return static_cast<int64_t>(total);
}

template <class T>
void count_up_as(T* out, int64_t count, T first) {
  for (int64_t i = 0; i < count; ++i) out[i] = first++;
}

int64_t sum(const void* in, int64_t count, bool is_wide) {
  return is_wide ? sum_as(static_cast<const uint64_t*>(in), count)
                 : sum_as(static_cast<const uint32_t*>(in), count);
}

void count_up(void* out, int64_t count, int64_t first, bool is_wide) {
  is_wide ? count_up_as<uint64_t>(static_cast<uint64_t*>(out), count, first)
          : count_up_as<uint32_t>(static_cast<uint32_t*>(out), count, first);
}

void add_kernels(Kernels& kernels) {
  kernels.scan = scan;
  kernels.sum = sum;
  kernels.count_up = count_up;
}

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_scan_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
