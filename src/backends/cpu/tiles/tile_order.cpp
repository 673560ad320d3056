#include "backends/cpu/tiles/tile_order.h"

#include "backends/cpu/tiles/tiling.h"

namespace restride::cpu {

TileOrder::TileOrder(const plan::Sweep& sweep, const Dims& tile, int64_t max_stretch)
    : grid_(tile) {
  int along_dst = -1;
  for (int d = 0; d < tile.size(); ++d) {
    grid_[d] = ceil_div(sweep.shape[d], tile[d]);
    if (grid_[d] > 1) along_dst = d;
  }
  bool in_stretch = true;
  for (const int64_t dim : visiting_order(sweep)) {
    const auto d = static_cast<int>(dim);
    if (grid_[d] == 1 || (d == along_dst && !in_stretch)) continue;
    if (!in_stretch || d == along_dst) {
      loops_.push_back({d, grid_[d], 1});
      in_stretch = false;
      continue;
    }
    const int64_t pieces = ceil_div(grid_[d], std::max<int64_t>(max_stretch / stretch_, 1));
    const int64_t count = ceil_div(grid_[d], pieces);
    loops_.push_back({d, count, 1});
    stretch_ *= count;
    if (pieces == 1) continue;
    loops_.insert(loops_.end(),
                  {{along_dst, grid_[along_dst], 1}, {d, ceil_div(grid_[d], count), count}});
    split_dim_ = d;
    in_stretch = false;
  }
  for (const Loop& loop : loops_) num_visits_ *= loop.count;
}

// NOLINTNEXTLINE(*-member-init): only the counters of the loops are used
TileOrder::Cursor::Cursor(const TileOrder& order, int64_t visit)
    : order_(order), visit_(visit), index_(Dims::filled(order.grid_.size(), 0)) {
  for (size_t i = 0; i < order.loops_.size(); ++i) {
    const Loop& loop = order.loops_[i];
    counters_[i] = visit % loop.count;
    visit /= loop.count;
    index_[loop.dim] += counters_[i] * loop.step;
  }
  while (past_edge()) step();
}

void TileOrder::Cursor::next() {
  step();
  while (past_edge()) step();
}

void TileOrder::Cursor::step() {
  ++visit_;
  for (size_t i = 0; i < order_.loops_.size(); ++i) {
    const Loop& loop = order_.loops_[i];
    index_[loop.dim] += loop.step;
    if (++counters_[i] < loop.count) return;
    index_[loop.dim] -= loop.count * loop.step;
    counters_[i] = 0;
  }
}

}  // namespace restride::cpu
