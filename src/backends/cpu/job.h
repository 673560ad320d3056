#pragma once

// The unit in which the CPU backend shares a plan out among threads.

#include <span>
#include <string>
#include <vector>

#include "backends/cpu/tiles/tile_order.h"
#include "backends/cpu/tiles/tile_program.h"

namespace restride::cpu {

/// Work in *visits* of about equal cost.
class Job {
 public:
  virtual ~Job() = default;

  virtual int64_t num_visits() const = 0;
  /// The bytes that an average visit reads and writes.
  virtual int64_t visit_cost() const = 0;
  virtual int64_t scratch_bytes() const = 0;

  /// Runs visits [begin, end). Any number of threads may run different ones.
  virtual void run(std::span<std::byte* const> addresses, int64_t begin, int64_t end,
                   Worker& worker) const = 0;

  virtual std::string describe() const = 0;
  virtual int64_t size_bytes() const = 0;
};

/// One sweep cut into tiles.
class SweepJob final : public Job {
 public:
  SweepJob(const plan::Sweep& sweep, const Options& options, Traffic traffic);

  int64_t num_visits() const override { return order_.num_visits(); }
  int64_t visit_cost() const override { return visit_cost_; }
  int64_t scratch_bytes() const override { return scratch_bytes_; }
  void run(std::span<std::byte* const> addresses, int64_t begin, int64_t end,
           Worker& worker) const override;
  std::string describe() const override;
  int64_t size_bytes() const override;

 private:
  /// An operand's place at each tile.
  struct Walk {
    int buffer = 0;
    int64_t offset_bytes = 0;
    int64_t end_bytes = 0;  // just past the operand's last byte
    Dims steps;             // from tile to tile
  };
  struct Position;

  void locate(std::span<std::byte* const> addresses, const Dims& index, Position& position) const;

  Dims tile_;
  /// The dimensions whose last tile is short. Bit i of an index into `programs_` says that a tile
  /// is at the end of the i-th.
  std::vector<int> ragged_;
  std::vector<TileProgram> programs_;
  TileOrder order_;
  std::vector<Walk> targets_;
  std::vector<Walk> sources_;
  int64_t visit_cost_ = 0;
  int64_t scratch_bytes_ = 0;
};

}  // namespace restride::cpu
