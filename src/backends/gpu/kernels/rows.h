#pragma once

// The direct path: each thread moves aligned vectors of the destination's rows.

#include "backends/gpu/kernels/vectors.h"

namespace restride::gpu {

/// Where an operand begins for this thread. Operands with equal strides share all but `base`.
struct Cursor {
  uint64_t base;
  uint64_t offset;
  const int64_t* words;
};

inline uint64_t row_offset(const RowJob& job, const int64_t* words, uint32_t row) {
  uint64_t offset = 0;
  RESTRIDE_NO_UNROLL
  for (uint32_t d = 0; d < job.rank; ++d) {
    offset += following<Divisor>(job)[d].divide(row) *
              static_cast<uint64_t>(words[kFirstStrideWord + 1 + d]);
  }
  return offset;
}

/// For a body that finds its kRaggedBytes among the constants, in `elements_in`.
inline constexpr int kRaggedBytesInTable = -1;

/// What a body loads from and stores to. `Body` gives kLanes, kUnroll and kRaggedBytes: the size of
/// the outputs' elements if their rows begin or end inside a vector, and else 0.
template <class Body>
class RowIo {
 public:
  static constexpr int kLanes = Body::kLanes;

  RowIo(Table table, const RowJob& job, uint32_t thread)
      : table_(table), job_(job), row_(thread), repeats_(job.repeats) {
    const uint32_t vector = job.row_threads.divide(row_);
    column_ = vector * kLanes;
    if (job.repeat_size == 0) {
      // A warp's repeats follow each other.
      column_step_ = kWarpThreads * kLanes;
      column_ += vector / kWarpThreads * (repeats_ - 1) * column_step_;
      const int32_t reach = job.row_length + job.boundary_mask - column_;
      repeats_ = smaller(repeats_, (reach + column_step_ - 1) / column_step_);
    } else {
      uint32_t group = row_;
      job.group_rows.divide(group);
      repeats_ = smaller<int32_t>(repeats_, job.repeat_size - job.groups.divide(group) * repeats_);
    }
    output_ = locate(0);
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
    const uint64_t offset = row_offset(job_, words, row_);
    return {static_cast<uint64_t>(words[kAddressWord]), offset, words};
  }

  /// For an operand with the strides of `like`.
  Cursor beside(const Cursor& like, uint32_t operand) const {
    return {static_cast<uint64_t>(table_.operand(job_.arguments, operand)[kAddressWord]),
            like.offset, like.words};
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
  void store(uint32_t output, const Batch<kBytes, kCount>& batch) const {
    constexpr int kSize = kBytes / kLanes;
    const Cursor cursor = beside(output_, output);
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
    const bool is_wanted = u == 0 || done_ + u < repeats_;
    const uint32_t repeat = is_wanted ? done_ + u : done_;
    int32_t column = column_ + repeat * column_step_;
    if constexpr (Body::kRaggedBytes == 0) {
      return {repeat, column, 0, kLanes, is_wanted};
    } else {
      const uint32_t start =
          output_.base + output_.offset + repeat * output_.words[kFirstStrideWord];
      int32_t phase = 0;
      if constexpr (Body::kRaggedBytes == kRaggedBytesInTable) {
        phase = static_cast<int32_t>(Body::elements_in(start & job_.boundary_mask, constants()));
      } else {
        phase = static_cast<int32_t>((start & job_.boundary_mask) / Body::kRaggedBytes);
      }
      column -= phase;
      const bool is_inside = column > -kLanes && column < job_.row_length;
      if (!is_inside) column = -(phase % kLanes);
      return {repeat, column, larger(-column, 0), smaller(job_.row_length - column, int{kLanes}),
              is_wanted && is_inside};
    }
  }

  template <int kSize, Access kAccess>
  static Span span(const Cursor& cursor, const Item& item) {
    int64_t lane_stride = kAccess == Access::kBroadcast ? 0 : kSize;
    if constexpr (kAccess >= Access::kStrided) lane_stride = cursor.words[kLaneStrideWord];
    return {cursor.base + (cursor.offset + item.repeat * cursor.words[kFirstStrideWord] +
                           item.column * lane_stride),
            lane_stride, item.first, item.end};
  }

  Table table_;
  const RowJob& job_;
  uint32_t row_;
  int32_t column_ = 0;
  int32_t column_step_ = 0;
  int32_t repeats_;
  int32_t done_ = 0;
  Cursor output_{};
};

}  // namespace restride::gpu
