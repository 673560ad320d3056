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

  uint64_t origin(const int64_t* words) const {
    uint64_t address = words[kAddressWord];
    uint32_t rest = number;
    RESTRIDE_NO_UNROLL
    for (uint32_t d = 0; d < job.grid_rank; ++d) {
      const GridDim& dim = table.at<GridDim>(job.grid_at)[d];
      const auto start = static_cast<int64_t>(uint64_t{dim.tiles.divide(rest)} * dim.step);
      address += smaller(start, dim.last_start) * words[kFirstStrideWord + d];
    }
    return address;
  }

  /// The offsets of some items in the image and in one operand.
  template <int kCount>
  struct Offsets {
    std::array<uint32_t, kCount> image;
    std::array<int32_t, kCount> operand;
  };

  /// Takes the indices of `dims` off each of `numbers`.
  template <size_t kCount>
  Offsets<kCount> offsets(const TileDim* dims, uint32_t rank, const int64_t* words,
                          std::array<uint32_t, kCount>& numbers) const {
    Offsets<kCount> result{};
    RESTRIDE_NO_UNROLL
    for (uint32_t d = 0; d < rank; ++d) {
      const TileDim dim = dims[d];
      const auto stride = static_cast<int32_t>(words[kFirstStrideWord + job.grid_rank + d]);
      RESTRIDE_UNROLL
      for (size_t u = 0; u < kCount; ++u) {
        const uint32_t index = dim.size.divide(numbers[u]);
        result.image[u] += index * dim.image_stride;
        result.operand[u] += static_cast<int32_t>(index) * stride;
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

  /// `thread` counts from the part's first warp.
  TileIo(const Tile& tile, const TilePart& part, uint32_t thread)
      : tile_(tile), part_(part), item_(thread) {
    decode();
  }

  bool advance() {
    item_ += kUnroll * threads();
    if (item_ >= part_.items) return false;
    decode();
    return true;
  }

  uint32_t num_operands() const { return part_.arguments.num_operands; }
  const uint8_t* constants() const { return tile_.table.at<uint8_t>(part_.arguments.constants_at); }

  Cursor locate(uint32_t operand) const {
    if (operand == 0) return {};
    const int64_t* const words = tile_.table.operand(part_.arguments, operand);
    // Null stands for the first source, whose offsets are at hand.
    return {tile_.origin(words), operand == 1 ? nullptr : words};
  }

  template <int kSize, Access kAccess>
  auto fetch(const Cursor& cursor) const {
    const int64_t* const words = cursor.words == nullptr ? first_source() : cursor.words;
    const auto rows = cursor.words == nullptr ? offsets_.operand : items_in(words).offsets.operand;
    int64_t lane_stride = kAccess == Access::kBroadcast ? 0 : kSize;
    if constexpr (kAccess >= Access::kStrided) lane_stride = words[kLaneStrideWord];
    std::array<Fetched<kSize, kLanes, kAccess>, kUnroll> vectors{};
    RESTRIDE_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      const int32_t position = positions_[u] < part_.run_length ? positions_[u] : 0;
      vectors[u].fetch({cursor.address + (rows[u] + position * static_cast<int32_t>(lane_stride)),
                        lane_stride, 0, smaller(part_.run_length - position, int{kLanes})});
    }
    return vectors;
  }

  template <Access kAccess, int kBytes, size_t kCount>
  void store(const Cursor& /*image*/, const Batch<kBytes, kCount>& batch) const {
    const uint32_t wrap_step = part_.outer_step - (part_.inner.size - 1) * part_.inner_step;
    RESTRIDE_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      const int32_t count = part_.run_length - positions_[u];
      if (count <= 0) continue;
      uint32_t outer = positions_[u];
      const uint32_t inner = part_.inner.divide(outer);
      const uint32_t at = part_.image_offset + offsets_.image[u] + outer * part_.outer_step +
                          inner * part_.inner_step;
      const uint32_t wraps = part_.wraps << smaller<uint32_t>(part_.inner.size - 1 - inner, 31);
      scatter(batch[u % kCount], at, count, wraps, wrap_step);
    }
  }

 private:
  struct Items {
    Tile::Offsets<kUnroll> offsets;
    std::array<int32_t, kUnroll> positions;
  };

  uint32_t threads() const { return part_.warps * kWarpThreads; }
  /// The image's words if there is no source.
  const int64_t* first_source() const {
    return tile_.table.operand(part_.arguments, Body::kHasSources ? 1 : 0);
  }

  /// Items past the last get positions past the run's end.
  Items items_in(const int64_t* words) const {
    Items items{};
    std::array<uint32_t, kUnroll> numbers{};
    RESTRIDE_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      numbers[u] = item_ + u * threads();
      items.positions[u] = part_.group.divide(numbers[u]);
    }
    items.offsets = tile_.offsets(following<TileDim>(part_), part_.rank, words, numbers);
    RESTRIDE_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      items.positions[u] = (items.positions[u] + numbers[u] * part_.group.size) * kLanes;
    }
    return items;
  }

  void decode() {
    const Items items = items_in(first_source());
    offsets_ = items.offsets;
    positions_ = items.positions;
  }

  /// Bit i of `wraps` is set if lane i is the last of an inner count.
  template <int kBytes>
  void scatter(const Packed<kBytes>& vector, uint32_t at, int32_t count, uint32_t wraps,
               uint32_t wrap_step) const {
    const uint32_t step = part_.inner_step;
    RESTRIDE_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) store_aligned(tile_.shared + at, vector.template element<kBytes / kLanes>(i));
      at += (wraps >> i & 1) != 0 ? wrap_step : step;
    }
  }

  const Tile& tile_;
  const TilePart& part_;
  uint32_t item_;
  Tile::Offsets<kUnroll> offsets_{};
  std::array<int32_t, kUnroll> positions_{};
};

/// Writes a tile's image to the destination.
class TileWriter {
 public:
  explicit TileWriter(const Tile& tile)
      : tile_(tile),
        job_(tile.job),
        words_(tile.table.at<int64_t>(tile.job.destination_at)),
        origin_(tile.origin(words_)) {
    if (job_.seam_mask == 0) return;
    const Divisor& tiles = tile.table.at<GridDim>(job_.grid_at)->tiles;
    uint32_t rest = tile.number;
    const uint32_t index = tiles.divide(rest);
    begin_mask_ = index > 0 ? job_.seam_mask : 0;
    end_mask_ = index + 1 < tiles.size ? job_.seam_mask : 0;
  }

  void write_whole_vectors(uint32_t thread) const {
    constexpr int kUnroll = 4;
    const uint32_t items = job_.runs * job_.run_vectors.size;
    RESTRIDE_NO_UNROLL
    for (uint32_t item = thread; item < items; item += kUnroll * kBlockThreads) {
      std::array<uint32_t, kUnroll> numbers{};
      std::array<int32_t, kUnroll> vectors{};
      RESTRIDE_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        numbers[u] = item + u * kBlockThreads;
        vectors[u] = job_.run_vectors.divide(numbers[u]);
      }
      const auto offsets = tile_.offsets(following<TileDim>(job_), job_.rank, words_, numbers);
      RESTRIDE_UNROLL
      for (int u = 0; u < kUnroll; ++u) {
        const uint64_t start = origin_ + offsets.operand[u];
        const int32_t at = gap(start, begin_mask_ | kMask) + vectors[u] * kVectorBytes;
        if (numbers[u] == 0 && at + kVectorBytes <= end_of(start)) {
          store_aligned(global(start + at), image_at(offsets.image[u] + at));
        }
      }
    }
  }

  /// A thread takes the head or the tail of a run.
  void write_partial_vectors(uint32_t thread) const {
    if (job_.has_partial_vectors == 0 || (begin_mask_ & end_mask_) != 0) return;
    RESTRIDE_NO_UNROLL
    for (uint32_t item = thread; item < 2 * job_.runs; item += kBlockThreads) {
      std::array<uint32_t, 1> run = {item / 2};
      const auto offsets = tile_.offsets(following<TileDim>(job_), job_.rank, words_, run);
      const uint64_t start = origin_ + offsets.operand[0];
      const int32_t begin = gap(start, begin_mask_);
      const int32_t end = end_of(start);
      const int32_t whole = gap(start, begin_mask_ | kMask);
      const int32_t at = item % 2 == 0 ? whole - kVectorBytes
                                       : whole + (larger(end - whole, 0) & -kVectorBytes);
      store_partial(global(start + at), image_at(offsets.image[0] + at), larger(begin - at, 0),
                    smaller(end - at, int{kVectorBytes}));
    }
  }

 private:
  static constexpr uint32_t kMask = kVectorBytes - 1;

  /// From an address to the next boundary.
  static int32_t gap(uint32_t address, uint32_t mask) { return -address & mask; }
  int32_t end_of(uint32_t start) const {
    return job_.run_bytes - ((start + job_.run_bytes) & end_mask_);
  }

  Chunk image_at(uint32_t offset) const {
    const uint8_t* const at = tile_.shared + ((kImageMargin + offset) & ~kMask);
    return shifted(load_aligned<kVectorBytes>(at), load_aligned<kVectorBytes>(at + kVectorBytes),
                   offset & kMask);
  }

  const Tile& tile_;
  const TileJob& job_;
  const int64_t* words_;
  uint64_t origin_;
  uint32_t begin_mask_ = 0;
  uint32_t end_mask_ = 0;
};

}  // namespace restride::gpu
