#include "backends/cpu/tiles/box_lines.h"

#include <algorithm>

#include "backends/cpu/tiles/axes.h"
#include "backends/cpu/tiles/tiling.h"

namespace restride::cpu {

BoxLines::BoxLines(const Dims& shape, const Dims& strides_bytes, int64_t element_bytes) {
  int64_t run_bytes = element_bytes;
  std::array<bool, kMaxDims> in_run{};
  for (const int64_t dim : memory_order(strides_bytes)) {
    const auto d = static_cast<int>(dim);
    const int64_t stride = std::abs(strides_bytes[d]);
    if (strides_bytes[d] < 0) first_ -= stride * (shape[d] - 1);
    in_run[d] = shape[d] > 1 && stride < run_bytes + kLineBytes;
    if (!in_run[d] || stride == 0) continue;
    run_bytes += stride * (shape[d] - 1);
    continuation_ = stride * shape[d];
  }
  std::vector<Axis> outer;
  bool runs_are_innermost = true;
  for (int d = 0; d < shape.size(); ++d) {
    runs_are_innermost &= !in_run[d] || outer.empty();
    if (in_run[d] || shape[d] == 1) continue;
    outer.push_back({shape[d], {.src = std::abs(strides_bytes[d])}});
    strides_aligned_ &= strides_bytes[d] % kLineBytes == 0;
  }
  const std::vector<Offsets> runs = enumerate(outer);
  if (runs_are_innermost) num_inner_runs_ = std::ssize(runs);
  for (const Offsets run : runs) {
    const int64_t start = first_ + run.src;
    if (run_bytes > element_bytes) all_.push_back(start);
    for (int64_t done = 0; done < run_bytes; done += kLineBytes) {
      all_.push_back(start + std::min(done + kLineBytes, run_bytes) - 1);
      without_firsts_.push_back(all_.back());
    }
  }
}

}  // namespace restride::cpu
