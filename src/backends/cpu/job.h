#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/tile_program.h"

namespace restride::cpu {

/// One sweep cut into tiles, numbered in the leading source's memory order.
class Job {
 public:
  Job(const Sweep& sweep, const Options& options, Traffic traffic);

  int64_t num_tiles() const { return num_tiles_; }
  /// The bytes that an average tile reads and writes.
  int64_t tile_cost() const { return tile_cost_; }

  /// Runs tiles [begin, end). Any number of threads may run different ones.
  void run(std::span<std::byte* const> addresses, int64_t begin, int64_t end) const;

  std::string describe() const;
  int64_t size_bytes() const;

 private:
  /// An operand's place at each tile.
  struct Walk {
    int buffer;
    int64_t offset_bytes;
    int64_t end_bytes;  // just past the operand's last byte
    Dims steps;         // along the grid
  };
  struct Position;

  void locate(std::span<std::byte* const> addresses, const Dims& index, Position& position) const;

  Dims tile_;
  Dims grid_;
  std::vector<Walk> targets_;
  std::vector<Walk> sources_;
  /// The grid dimensions whose last tile is short. Bit i of an index into `programs_` says that a
  /// tile is at the end of the i-th.
  std::vector<int> ragged_;
  std::vector<TileProgram> programs_;
  int64_t num_tiles_ = 0;
  int64_t tile_cost_ = 0;
  int64_t scratch_bytes_ = 0;
  bool prefetches_;
};

}  // namespace restride::cpu
