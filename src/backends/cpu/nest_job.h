#pragma once

// Runs the moves that reduce, and those that share costly values.

#include "backends/cpu/formulas/block_loop.h"
#include "backends/cpu/job.h"
#include "plan/move/loop_nest.h"

namespace restride::cpu {

/// A nest, cut along its kept dimensions into *bands*, which have all of the reduced ones. A band
/// goes through one loop for each stage while it is in the cache.
class NestJob final : public Job {
 public:
  NestJob(plan::LoopNest nest, const Options& options, Traffic traffic);

  int64_t num_visits() const override { return product(grid_); }
  int64_t visit_cost() const override { return visit_cost_; }
  int64_t scratch_bytes() const override { return scratch_bytes_; }
  void run(std::span<std::byte* const> addresses, int64_t begin, int64_t end,
           Worker& worker) const override;
  std::string describe() const override;
  int64_t size_bytes() const override;

 private:
  class Planner;

  /// Where an operand's band is.
  struct Place {
    /// Of the plan, or -1 for scratch memory.
    int buffer = -1;
    int64_t offset_bytes = 0;
    /// Along the grid.
    Dims steps{};
  };
  struct Total {
    int place;
    ElementBytes identity;
    int64_t element_bytes;
  };
  /// An output whose band is one run. It is computed in scratch memory and stored past the cache.
  struct Streamed {
    int target;
    int computed;
    /// For each index of the band's first dimension.
    int64_t bytes;
  };

  void locate(std::span<std::byte* const> addresses, const Dims& index, std::byte* scratch,
              std::byte** places) const;

  /// The innermost kept dimension, and then the reduced ones.
  Dims band_;
  Dims grid_;
  int64_t inner_extent_ = 0;
  std::vector<Place> places_;
  std::vector<Total> totals_;
  std::vector<BlockLoop> loops_;
  std::vector<Streamed> streamed_;
  std::vector<std::pair<int, BoxLines>> fetched_;  // by place
  int64_t loops_at_ = 0;                           // in scratch memory, after the places
  int64_t scratch_bytes_ = 0;
  int64_t visit_cost_ = 0;
  int64_t work_ = 0;
};

}  // namespace restride::cpu
