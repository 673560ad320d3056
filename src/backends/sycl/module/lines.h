#pragma once

// A block's share of a job as *lines*, along which every operand has one stride. Both kinds have
// `count` lines of up to `longest` elements, and `locate(operand)` gives a function from a line's
// number to its Strip.

#include "backends/gpu/kernels/tiles.h"
#include "backends/sycl/module/strips.h"

namespace restride::gpu {

/// A line is what a thread of a RowJob has.
class RowLines {
 public:
  RowLines(Table table, const RowJob& job, uint32_t first_thread)
      : table_(table), job_(job), first_(first_thread) {}

  const Arguments& arguments() const { return job_.arguments; }
  int count() const { return static_cast<int>(smaller(job_.threads - first_, kBlockThreads)); }
  int longest() const { return job_.repeats; }
  int length(int line) const {
    uint32_t row = first_ + line;
    return smaller(job_.repeats, job_.row_length - column(row));
  }

  auto locate(uint32_t operand) const {
    return [this, words = table_.operand(job_.arguments, operand)](int line) {
      uint32_t row = first_ + line;
      const int64_t along = column(row) * words[kLaneStrideWord];
      return Strip{words[kAddressWord] + row_offset(job_, words, row) + along,
                   words[kLaneStrideWord]};
    };
  }

 private:
  /// Leaves a thread's row in `thread`.
  int column(uint32_t& thread) const {
    return static_cast<int>(job_.row_threads.divide(thread)) * job_.repeats;
  }

  Table table_;
  const RowJob& job_;
  uint32_t first_;
};

/// A line is a run of a tile's part, and operand 0 is the image.
class TileLines {
 public:
  TileLines(const Tile& tile, const TilePart& part) : tile_(tile), part_(part) {}

  const Arguments& arguments() const { return part_.arguments; }
  int count() const { return static_cast<int>(part_.items / part_.inner); }
  int longest() const { return static_cast<int>(part_.inner); }
  int length(int /*line*/) const { return longest(); }

  auto locate(uint32_t operand) const {
    const int64_t* const words = tile_.table.operand(part_.arguments, operand);
    const Strip first =
        operand == 0 ? Strip{reinterpret_cast<uint64_t>(tile_.shared) + part_.image_offset,
                             static_cast<int32_t>(part_.lane_step)}
                     : Strip{words[kAddressWord] + tile_.offset(words), words[kLaneStrideWord]};
    return [this, operand, words, first](int line) {
      const auto place =
          tile_.places<1>(following<TileLevel>(part_), part_.levels, words, {line * part_.inner});
      const auto offset = static_cast<int32_t>(operand == 0 ? place.image[0] : place.operand[0]);
      return Strip{first.address + offset, first.stride};
    };
  }

 private:
  const Tile& tile_;
  const TilePart& part_;
};

inline void write_image(const Tile& tile) {
  const TileJob& job = tile.job;
  const auto* const words = tile.table.at<int64_t>(job.destination_at);
  const uint64_t origin = words[kAddressWord] + tile.offset(words);
  const uint64_t image = reinterpret_cast<uint64_t>(tile.shared) + kImageMargin;
  for (uint32_t run = 0; run < job.runs; ++run) {
    const auto place =
        tile.places<1>(following<TileLevel>(job), job.levels, words, {run * job.run_vectors});
    copy_strip<1>({origin + static_cast<int32_t>(place.operand[0]), 1}, {image + place.image[0], 1},
                  static_cast<int>(job.run_bytes));
  }
}

}  // namespace restride::gpu
