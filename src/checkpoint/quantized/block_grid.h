#pragma once

// The blocks of a weight in block FP8.

#include <algorithm>
#include <set>

#include "checkpoint/quantized/weights.h"

namespace restride::checkpoint {

/// Turns boxes of a weight into boxes of its blocks, and back.
class BlockGrid {
 public:
  explicit BlockGrid(const Dims& shape) : shape_(shape), block_(Dims::filled(shape.size(), 1)) {
    block_.back() = block_[block_.size() - 2] = kFp8Block;
  }

  const Dims& block() const { return block_; }

  Box blocks_of(Box box) const {
    for (int d = 0; d < block_.size(); ++d) {
      const int64_t end = ceil_div(box.start[d] + box.shape[d], block_[d]);
      box.start[d] /= block_[d];
      box.shape[d] = end - box.start[d];
    }
    return box;
  }

  Box elements_of(Box box) const {
    for (int d = 0; d < block_.size(); ++d) {
      box.start[d] *= block_[d];
      box.shape[d] = std::min(box.shape[d] * block_[d], shape_[d] - box.start[d]);
    }
    return box;
  }

  /// Cuts `blocks` on both sides of each block in which one of these boxes of elements begins or
  /// ends. With parts of rows 0:300 and 300:600, blocks 0:5 become 0:2, 2:3, 3:4 and 4:5.
  std::vector<Box> cut(const Box& blocks, std::span<const Box> boxes) const {
    std::vector<Box> cells(1);
    for (int d = 0; d < block_.size(); ++d) {
      const int64_t first = blocks.start[d];
      const int64_t last = first + blocks.shape[d];
      std::set<int64_t> edges = {first, last};
      for (const Box& box : boxes) {
        for (const int64_t edge : {box.start[d], box.start[d] + box.shape[d]}) {
          edges.insert({std::clamp(edge / block_[d], first, last),
                        std::clamp(ceil_div(edge, block_[d]), first, last)});
        }
      }
      for (const Box& outer : std::exchange(cells, {})) {
        for (auto edge = edges.begin(); *edge != last; ++edge) {
          Box& cell = cells.emplace_back(outer);
          cell.start.push_back(*edge);
          cell.shape.push_back(*std::next(edge) - *edge);
        }
      }
    }
    return cells;
  }

 private:
  Dims shape_;
  Dims block_;
};

}  // namespace restride::checkpoint
