#pragma once

// The path through shared memory. Vectors are loaded along the sources' runs and scattered into an
// image of a box of the destination, which is then written in aligned vectors along its own runs.
// That one form covers transposes, tiny inner sizes, and narrow boxes side by side.

#include "backends/gpu/kernels/rows.h"

namespace restride::gpu {

/// One block's share of a TileJob.
struct Tile {
  Table table;
  const TileJob& job;
  uint32_t number;
  uint8_t* shared;

  /// Of the tile's first element in an operand.
  uint64_t offset(const int64_t* words) const {
    uint64_t bytes = 0;
    uint32_t rest = number;
    RESTRIDE_NO_UNROLL
    for (uint32_t d = 0; d < job.grid_rank; ++d) {
      const GridDim& dim = table.at<GridDim>(job.grid_at)[d];
      const auto start = static_cast<int64_t>(uint64_t{dim.tiles.divide(rest)} * dim.step);
      bytes += smaller(start, dim.last_start) * words[kFirstStrideWord + d];
    }
    return bytes;
  }

  /// Where some items are.
  template <size_t kCount>
  struct Places {
    std::array<uint32_t, kCount> image;
    std::array<uint32_t, kCount> position;
    /// Signed, once all levels have been added.
    std::array<uint32_t, kCount> operand;
  };

  template <size_t kCount>
  Places<kCount> places(const TileLevel* levels, uint32_t count, const int64_t* words,
                        const std::array<uint32_t, kCount>& items) const {
    const int64_t* const steps = words + kFirstStrideWord + job.grid_rank;
    Places<kCount> result{};
    const auto add = [&](uint32_t level, size_t u, uint32_t quotient) {
      result.image[u] += quotient * levels[level].image_step;
      result.position[u] += quotient * levels[level].position_step;
      result.operand[u] += quotient * static_cast<uint32_t>(steps[level]);
    };
    RESTRIDE_UNROLL
    for (size_t u = 0; u < kCount; ++u) add(0, u, items[u]);
    RESTRIDE_NO_UNROLL
    for (uint32_t level = 1; level < count; ++level) {
      RESTRIDE_UNROLL
      for (size_t u = 0; u < kCount; ++u) {
        add(level, u, small_quotient(items[u], levels[level].reciprocal));
      }
    }
    return result;
  }
};

/// As RowIo, with the image as the only output.
template <class Body>
class TileIo {
 public:
  static constexpr int kLanes = Body::kLanes;
  static constexpr int kUnroll = Body::kUnroll;

  TileIo(const Tile& tile, const TilePart& part, uint32_t thread)
      : tile_(tile), part_(part), item_(thread) {}

  bool advance() {
    item_ += kUnroll * part_.threads;
    return item_ < part_.items;
  }

  uint32_t num_operands() const { return part_.arguments.num_operands; }
  const uint8_t* constants() const { return tile_.table.at<uint8_t>(part_.arguments.constants_at); }

  Cursor locate(uint32_t operand) const {
    const int64_t* const words = tile_.table.operand(part_.arguments, operand);
    return {static_cast<uint64_t>(words[kAddressWord]), tile_.offset(words), words};
  }

  Cursor beside(const Cursor& like, uint32_t operand) const {
    return {static_cast<uint64_t>(tile_.table.operand(part_.arguments, operand)[kAddressWord]),
            like.offset, like.words};
  }

  template <int kSize, Access kAccess>
  auto fetch(const Cursor& cursor) {
    find_items(cursor.words);
    int32_t lane_stride = kAccess == Access::kBroadcast ? 0 : kSize;
    if constexpr (kAccess >= Access::kStrided) lane_stride = cursor.words[kLaneStrideWord];
    std::array<Fetched<kSize, kLanes, kAccess>, kUnroll> vectors{};
    RESTRIDE_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      const auto offset =
          static_cast<int32_t>(items_.operand[u] + items_.position[u] * lane_stride);
      vectors[u].fetch({cursor.base + cursor.offset + offset, lane_stride, 0, kLanes});
    }
    return vectors;
  }

  template <Access kAccess, int kBytes, size_t kCount>
  void store(uint32_t /*output*/, const Batch<kBytes, kCount>& batch) {
    if constexpr (!Body::kHasSources) find_items(tile_.table.operand(part_.arguments, 0));
    if (kLanes > 1 && part_.wraps != 0) {
      scatter<true>(batch);
    } else {
      scatter<false>(batch);
    }
  }

 private:
  /// Items past the last load what it does.
  void find_items(const int64_t* words) {
    std::array<uint32_t, kUnroll> numbers{};
    RESTRIDE_UNROLL
    for (int u = 0; u < kUnroll; ++u)
      numbers[u] = smaller(item_ + u * part_.threads, part_.items - 1);
    items_ = tile_.places(following<TileLevel>(part_), part_.levels, words, numbers);
    RESTRIDE_UNROLL
    for (int u = 0; u < kUnroll; ++u)
      items_.position[u] = smaller(items_.position[u], part_.last_position);
  }

  template <bool kWraps, int kBytes, size_t kCount>
  void scatter(const Batch<kBytes, kCount>& batch) const {
    const TilePart part = part_;
    RESTRIDE_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      // One lane is stored again instead, or the compiler would move its load behind the branch.
      if (kLanes > 1 && item_ + u * part.threads >= part.items) break;
      const uint32_t position = items_.position[u];
      uint8_t* at =
          tile_.shared + (part.image_offset + items_.image[u] + position * part.lane_step);
      uint32_t wraps = 0;
      if constexpr (kWraps) {
        const uint32_t rows = small_quotient(position, part.inner_reciprocal);
        at += static_cast<int32_t>(rows * part.wrap_step);
        wraps = part.wraps << smaller<uint32_t>((rows + 1) * part.inner - 1 - position, 31);
      }
      RESTRIDE_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        store_aligned(at, batch[u % kCount].template element<kBytes / kLanes>(i));
        at += static_cast<int32_t>(part.lane_step + ((wraps >> i & 1) != 0 ? part.wrap_step : 0));
      }
    }
  }

  const Tile& tile_;
  const TilePart& part_;
  uint32_t item_;
  Tile::Places<kUnroll> items_{};
};

/// Writes a tile's image to the destination.
class TileWriter {
 public:
  explicit TileWriter(const Tile& tile)
      : tile_(tile),
        job_(tile.job),
        words_(tile.table.at<int64_t>(tile.job.destination_at)),
        origin_(words_[kAddressWord] + tile.offset(words_)) {}

  void write_whole_vectors(uint32_t thread) const {
    constexpr int kUnroll = 4;
    const uint32_t items = job_.runs * job_.run_vectors;
    const int32_t last = job_.run_bytes - kVectorBytes;
    RESTRIDE_NO_UNROLL
    for (uint32_t item = thread; item < items; item += kUnroll * kBlockThreads) {
      std::array<uint32_t, kUnroll> numbers{};
      RESTRIDE_UNROLL
      for (int u = 0; u < kUnroll; ++u) numbers[u] = smaller(item + u * kBlockThreads, items - 1);
      const auto places = tile_.places(following<TileLevel>(job_), job_.levels, words_, numbers);
      RESTRIDE_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        const int32_t at = gap(origin_ + places.operand[u]) + places.position[u];
        const Chunk vector = image_at(places.image[u] + at);
        if (item + u * kBlockThreads < items && at <= last) {
          store_aligned(global(origin_ + static_cast<int32_t>(places.operand[u] + at)), vector);
        }
      }
    }
  }

  /// A thread takes the head or the tail of a run.
  void write_partial_vectors(uint32_t thread) const {
    if (job_.has_partial_vectors == 0) return;
    const bool is_tail = thread % 2 == 1;
    if (job_.overlaps != 0) {
      const GridDim* const grid = tile_.table.at<GridDim>(job_.grid_at);
      const Divisor& tiles = grid[job_.overlaps - 1].tiles;
      uint32_t rest = tile_.number;
      if (job_.overlaps == 2) grid[0].tiles.divide(rest);
      if (tiles.divide(rest) != (is_tail ? tiles.size - 1 : 0)) return;
    }
    RESTRIDE_NO_UNROLL
    for (uint32_t run = thread / 2; run < job_.runs; run += kBlockThreads / 2) {
      const auto places = tile_.places<1>(following<TileLevel>(job_), job_.levels, words_,
                                          {run * job_.run_vectors});
      const uint64_t start = origin_ + static_cast<int32_t>(places.operand[0]);
      const auto end = static_cast<int32_t>(job_.run_bytes);
      const int32_t whole = gap(start);
      const int32_t at = whole + (is_tail ? larger(end - whole, 0) & -kVectorBytes : -kVectorBytes);
      store_partial(global(start + at), image_at(places.image[0] + at), larger(-at, 0),
                    smaller(end - at, int{kVectorBytes}));
    }
  }

 private:
  static constexpr uint32_t kMask = kVectorBytes - 1;

  /// From an address to the next whole vector.
  static int32_t gap(uint32_t address) { return -address & kMask; }

  Chunk image_at(uint32_t offset) const {
    const uint8_t* const at = tile_.shared + ((kImageMargin + offset) & ~kMask);
    return shifted(load_aligned<kVectorBytes>(at), load_aligned<kVectorBytes>(at + kVectorBytes),
                   offset);
  }

  const Tile& tile_;
  const TileJob& job_;
  const int64_t* words_;
  uint64_t origin_;
};

}  // namespace restride::gpu
