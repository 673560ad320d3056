#pragma once

// Walks a sweep's tiles in an order that suits the caches.

#include <cstdint>
#include <vector>

#include "plan/move/sweep.h"

namespace restride::cpu {

/// The order in which a sweep's tiles are visited: along the source, in stretches, and from stretch
/// to stretch along the destination. Reads stay long, and the cache lines that two tiles share in
/// the destination meet again within one stretch.
class TileOrder {
 public:
  TileOrder(const plan::Sweep& sweep, const Dims& tile, int64_t max_stretch);

  /// Tiles along each dimension of the sweep.
  const Dims& grid() const { return grid_; }
  /// Visits are numbered from 0. A few, past the edge in a last stretch, are no tile.
  int64_t num_visits() const { return num_visits_; }
  /// Visits that differ by this continue each other in the destination.
  int64_t stretch() const { return stretch_; }

  class Cursor {
   public:
    Cursor(const TileOrder& order, int64_t visit);

    /// num_visits() once there are no more tiles.
    int64_t visit() const { return visit_; }
    const Dims& index() const { return index_; }
    void next();

   private:
    void step();
    bool past_edge() const {
      return order_.split_dim_ >= 0 && index_[order_.split_dim_] >= order_.grid_[order_.split_dim_];
    }

    const TileOrder& order_;
    int64_t visit_;
    Dims index_;
    std::array<int64_t, kMaxDims + 1> counters_;
  };

 private:
  struct Loop {
    int dim;
    int64_t count;
    int64_t step;
  };

  Dims grid_;
  std::vector<Loop> loops_;  // innermost first
  int split_dim_ = -1;       // has two loops
  int64_t num_visits_ = 1;
  int64_t stretch_ = 1;
};

}  // namespace restride::cpu
