#pragma once

// The direct path: each thread moves aligned vectors of the destination's rows.

#include "backends/gpu/kernels/vectors.h"

namespace restride::gpu {

/// Where an operand begins for this thread.
struct Cursor {
  uint64_t address;
  const int64_t* words;
};

/// What a body loads from and stores to. `Body` gives kLanes, kUnroll, kMostDims, and kRaggedBytes:
/// the size of the first output's elements if its rows begin or end inside a vector, and else 0.
template <class Body>
class RowIo {
 public:
  static constexpr int kLanes = Body::kLanes;

  RowIo(Table table, const RowJob& job, uint32_t thread)
      : table_(table), job_(job), repeats_(job.repeats) {
    const uint32_t vector = job.row_threads.divide(thread);
    RESTRIDE_UNROLL
    for (uint32_t d = 0; d < Body::kMostDims; ++d) {
      if (d >= job.rank) break;
      index_[d] = following<Divisor>(job)[d].divide(thread);
      if (d == job.repeat_dim) {
        repeats_ = smaller<int32_t>(repeats_, job.repeat_size - index_[d] * repeats_);
      }
    }
    column_ = vector * kLanes;
    if (job.repeat_dim == kAlongRow) {
      // A warp's repeats follow each other.
      column_step_ = kWarpThreads * kLanes;
      column_ += vector / kWarpThreads * (repeats_ - 1) * column_step_;
      const int32_t reach = job.row_length + job.boundary_mask - column_;
      repeats_ = smaller(repeats_, (reach + column_step_ - 1) / column_step_);
    }
    if constexpr (Body::kRaggedBytes > 0) lead_ = locate(0);
  }

  bool has_work() const { return done_ < repeats_; }
  bool advance() {
    done_ += Body::kUnroll;
    return has_work();
  }

  uint32_t num_operands() const { return job_.arguments.num_operands; }
  const uint8_t* constants() const { return table_.at<uint8_t>(job_.arguments.constants_at); }

  Cursor locate(uint32_t operand) const {
    const int64_t* const words = table_.operand(job_.arguments, operand);
    uint64_t address = words[kAddressWord];
    RESTRIDE_UNROLL
    for (uint32_t d = 0; d < Body::kMostDims; ++d) {
      if (d >= job_.rank) break;
      address += index_[d] * static_cast<uint64_t>(words[kFirstStrideWord + 1 + d]);
    }
    return {address, words};
  }

  /// `kCount` is 1 for an operand that is the same in every repeat.
  template <int kSize, Access kAccess, int kCount = Body::kUnroll>
  auto fetch(const Cursor& cursor) const {
    std::array<Fetched<kSize, kLanes, kAccess>, kCount> vectors{};
    RESTRIDE_UNROLL
    for (int u = 0; u < kCount; ++u) vectors[u].fetch(span<kSize, kAccess>(cursor, item(u)));
    return vectors;
  }

  template <Access kAccess, int kBytes, size_t kCount>
  void store(const Cursor& cursor, const Batch<kBytes, kCount>& batch) const {
    constexpr int kSize = kBytes / kLanes;
    RESTRIDE_UNROLL
    for (int u = 0; u < Body::kUnroll; ++u) {
      const Item wanted = item(u);
      if (!wanted.exists) continue;
      store_vector<kSize, kAccess>(span<kSize, kAccess>(cursor, wanted), batch[u % kCount]);
    }
  }

 private:
  /// One that does not exist names some element that does, so that its loads are harmless.
  struct Item {
    uint32_t repeat;
    int32_t column;
    int first;
    int end;
    bool exists;
  };

  Item item(int u) const {
    const uint32_t repeat = smaller(done_ + u, repeats_ - 1);
    const bool is_wanted = done_ + u < repeats_;
    int32_t column = column_ + repeat * column_step_;
    if constexpr (Body::kRaggedBytes == 0) {
      return {repeat, column, 0, kLanes, is_wanted};
    } else {
      const uint32_t start = lead_.address + repeat * lead_.words[kFirstStrideWord];
      column -= (start & job_.boundary_mask) / Body::kRaggedBytes;
      const int first = larger(-column, 0);
      const int end = smaller(job_.row_length - column, int{kLanes});
      const bool is_inside = first < end;
      return {repeat, is_inside ? column : 0, is_inside ? first : 0, is_inside ? end : 1,
              is_wanted && is_inside};
    }
  }

  template <int kSize, Access kAccess>
  static Span span(const Cursor& cursor, const Item& item) {
    int64_t lane_stride = kAccess == Access::kBroadcast ? 0 : kSize;
    if constexpr (kAccess >= Access::kStrided) lane_stride = cursor.words[kLaneStrideWord];
    return {cursor.address + item.repeat * cursor.words[kFirstStrideWord] +
                item.column * lane_stride,
            lane_stride, item.first, item.end};
  }

  Table table_;
  const RowJob& job_;
  std::array<uint32_t, Body::kMostDims> index_{};
  int32_t column_ = 0;
  int32_t column_step_ = 0;
  int32_t repeats_;
  int32_t done_ = 0;
  Cursor lead_{};
};

}  // namespace restride::gpu
