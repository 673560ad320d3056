#include "backends/cpu/tiles/axes.h"

#include <algorithm>

namespace restride::cpu {

TileMove::TileMove(const Dims& shape, const Dims& src_strides, const Dims& dst_strides,
                   int64_t element_bytes)
    : unit_bytes(element_bytes) {
  for (int d = shape.size() - 1; d >= 0; --d) {
    if (shape[d] == 1) continue;
    const Offsets step{src_strides[d], dst_strides[d]};
    if (axes.empty() && step == Offsets{unit_bytes, unit_bytes}) {
      unit_bytes *= shape[d];
    } else if (!axes.empty() && step == Offsets{axes.back().step.src * axes.back().size,
                                                axes.back().step.dst * axes.back().size}) {
      axes.back().size *= shape[d];
    } else {
      axes.push_back({shape[d], step});
    }
  }
  std::ranges::reverse(axes);
}

int64_t TileMove::units() const {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

int64_t TileMove::src_begin() const {
  int64_t begin = 0;
  for (const Axis& axis : axes) begin += std::min<int64_t>(axis.step.src, 0) * (axis.size - 1);
  return begin;
}

int64_t TileMove::src_end() const {
  int64_t end = unit_bytes;
  for (const Axis& axis : axes) end += std::max<int64_t>(axis.step.src, 0) * (axis.size - 1);
  return end;
}

std::vector<Offsets> enumerate(std::span<const Axis> axes) {
  std::vector<Offsets> all(1);
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    const size_t inner = all.size();
    all.resize(inner * axis->size);
    for (size_t i = inner; i < all.size(); ++i) {
      all[i] = {all[i - inner].src + axis->step.src, all[i - inner].dst + axis->step.dst};
    }
  }
  return all;
}

Runs to_runs(const TileMove& move, size_t loop_axis) {
  if (move.axes.empty()) return {move.unit_bytes, 1, {}, {Offsets()}};
  std::vector<Axis> others = move.axes;
  others.erase(others.begin() + static_cast<ptrdiff_t>(loop_axis));
  const Axis& loop = move.axes[loop_axis];
  return {move.unit_bytes, loop.size, loop.step, enumerate(others)};
}

}  // namespace restride::cpu
