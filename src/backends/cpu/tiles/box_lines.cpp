#include "backends/cpu/tiles/box_lines.h"

#include <algorithm>

#include "backends/cpu/tiles/axes.h"
#include "backends/cpu/tiles/tiling.h"

namespace restride::cpu {

BoxRuns::BoxRuns(const Dims& shape, const Dims& strides_bytes, int64_t element_bytes)
    : run_bytes(element_bytes) {
  int64_t first = 0;
  for (const int64_t dim : memory_order(strides_bytes)) {
    const auto d = static_cast<int>(dim);
    const int64_t stride = std::abs(strides_bytes[d]);
    if (shape[d] == 1 || stride == 0) continue;
    if (strides_bytes[d] < 0) first -= stride * (shape[d] - 1);
    is_outer[d] = stride >= run_bytes + kLineBytes;
    if (is_outer[d]) continue;
    run_bytes += stride * (shape[d] - 1);
    continuation = stride * shape[d];
  }
  std::vector<Axis> outer;
  for (int d = 0; d < shape.size(); ++d) {
    if (is_outer[d]) outer.push_back({shape[d], {.src = std::abs(strides_bytes[d])}});
  }
  for (const Offsets run : enumerate(outer)) starts.push_back(first + run.src);
}

BoxLines::BoxLines(const Dims& shape, const Dims& strides_bytes, int64_t element_bytes) {
  const BoxRuns runs(shape, strides_bytes, element_bytes);
  first_ = runs.starts[0];
  continuation_ = runs.continuation;
  for (const int64_t start : runs.starts) {
    strides_aligned_ &= (start - first_) % kLineBytes == 0;
    if (runs.run_bytes > element_bytes) all_.push_back(start);
    for (int64_t done = 0; done < runs.run_bytes; done += kLineBytes) {
      all_.push_back(start + std::min(done + kLineBytes, runs.run_bytes) - 1);
      without_firsts_.push_back(all_.back());
    }
  }
}

}  // namespace restride::cpu
