#include "backends/cpu/tiles/packing.h"

#include <algorithm>

#include "backends/cpu/tiles/box_lines.h"
#include "core/arithmetic.h"

namespace restride::cpu {
namespace {

/// The most lines of the runs that fall into one set of an L2 cache with ways of this size.
int64_t most_in_one_set(const BoxRuns& runs) {
  constexpr int64_t kWayBytes = 64 * kKiB;
  std::array<int32_t, kWayBytes / kLineBytes> counts{};
  for (const int64_t start : runs.starts) {
    for (int64_t at = start; at < start + runs.run_bytes; at += kLineBytes)
      ++counts[at % kWayBytes / kLineBytes];
  }
  return std::ranges::max(counts);
}

}  // namespace

std::optional<Packing> Packing::for_box(const Dims& shape, const Dims& strides_bytes,
                                        int64_t element_bytes) {
  constexpr int64_t kMostInOneSet = 16;  // the cache's ways
  if (std::ranges::min(strides_bytes) < 0) return std::nullopt;
  const BoxRuns box(shape, strides_bytes, element_bytes);
  if (box.run_bytes < kLineBytes || most_in_one_set(box) <= kMostInOneSet) return std::nullopt;

  Packing packing{strides_bytes};
  const int64_t pitch = round_up(box.run_bytes, kLineBytes);
  int64_t stride = pitch;
  for (int d = shape.size() - 1; d >= 0; --d) {
    if (box.is_outer[d]) packing.strides_bytes[d] = std::exchange(stride, stride * shape[d]);
  }
  packing.runs.bytes = box.run_bytes;
  for (const int64_t start : box.starts) {
    packing.runs.origins.push_back({start, std::ssize(packing.offsets) * kLineBytes});
    for (int64_t at = 0; at < pitch; at += kLineBytes) packing.offsets.push_back(start + at);
  }
  packing.reach_bytes = box.starts.back() + pitch;
  // The next tile mostly continues the runs.
  for (int64_t i = 0; i < LineFetch::kCopyLead; ++i)
    packing.offsets.push_back(packing.offsets[i] + box.continuation);
  return packing;
}

}  // namespace restride::cpu
