#pragma once

// The path of formulas with reductions: a team of threads goes over a row once for each stage.

#include "backends/gpu/kernels/lanes.h"
#include "backends/gpu/kernels/rows.h"

namespace restride::gpu {

/// What a body with reductions loads from and stores to. `Body` gives kLanes, kUnroll, kIsColumnar,
/// and kIsFlat if there is one reduced dimension. A thread takes kUnroll vectors in each *round*.
/// Neighbouring threads read neighbouring vectors, so they are a team's members along rows, and
/// of different teams along columns.
template <class Body>
class ReductionIo {
 public:
  static constexpr int kLanes = Body::kLanes;
  static constexpr int kResultLanes = Body::kIsColumnar ? kLanes : 1;

  ReductionIo(Table table, const ReductionJob& job, uint32_t block, uint32_t thread,
              uint8_t* shared)
      : table_(table),
        job_(job),
        shared_(shared),
        thread_(thread),
        member_(Body::kIsColumnar ? thread >> job.teams_bits : thread & (members() - 1)),
        result_((block << job.teams_bits) + (Body::kIsColumnar
                                                 ? thread & ((1U << job.teams_bits) - 1)
                                                 : thread >> job.members_bits)),
        exists_(result_ < job.results) {
    // Teams past the end still meet the others at barriers.
    result_ = smaller(result_, job.results - 1);
  }

  const uint8_t* constants() const { return table_.at<uint8_t>(job_.arguments.constants_at); }
  bool exists() const { return exists_; }
  uint32_t terms() const { return job_.terms; }

  /// A round goes by the thread's first term in it.
  uint32_t first_round() const { return member_; }
  uint32_t after(uint32_t round) const { return round + (Body::kUnroll << job_.members_bits); }
  bool has(uint32_t round, int u = 0) const { return round + u * members() < job_.terms; }
  /// Then what a thread has loaded stays in its registers for the later stages.
  bool has_one_round() const { return after(0) >= job_.terms; }

  Cursor locate(uint32_t operand) const {
    const int64_t* const words = table_.operand(job_.arguments, operand);
    return {words[kAddressWord] + offset_of(words, result_, 0, job_.kept_rank), 0, words};
  }

  uint64_t address(const Cursor& cursor, uint32_t term) const {
    if constexpr (Body::kIsFlat) {
      return cursor.base + term * cursor.words[kFirstStrideWord + job_.kept_rank];
    } else {
      return cursor.base + offset_of(cursor.words, term, job_.kept_rank, job_.reduced_rank);
    }
  }

  /// Terms past the end repeat the round's first.
  template <int kSize, Access kAccess>
  auto fetch(const Cursor& cursor, uint32_t round) const {
    std::array<Fetched<kSize, kLanes, kAccess>, Body::kUnroll> vectors{};
    RESTRIDE_UNROLL
    for (int u = 0; u < Body::kUnroll; ++u) {
      const uint32_t term = has(round, u) ? round + u * members() : round;
      vectors[u].fetch(span<kAccess>(cursor, address(cursor, term), kLanes));
    }
    return vectors;
  }

  /// For an operand that is the same for all terms.
  template <int kSize, Access kAccess>
  auto fetch_once(const Cursor& cursor) const {
    std::array<Fetched<kSize, kResultLanes, kAccess>, 1> vector{};
    vector[0].fetch(span<kAccess>(cursor, cursor.base, kResultLanes));
    return vector;
  }

  template <Access kAccess, int kBytes>
  void store(const Cursor& cursor, uint32_t round, int u, const Batch<kBytes, 1>& vector) const {
    if (!exists_) return;
    store_vector<kBytes / kLanes, kAccess>(
        span<kAccess>(cursor, address(cursor, round + u * members()), kLanes), vector[0]);
  }

  template <Access kAccess, int kBytes>
  void store_once(const Cursor& cursor, const Batch<kBytes, 1>& vector) const {
    if (!exists_ || member_ != 0) return;
    store_vector<kBytes / kResultLanes, kAccess>(span<kAccess>(cursor, cursor.base, kResultLanes),
                                                 vector[0]);
  }

  /// Gives every member the totals of its team. All threads of the block call it.
  template <Pointwise kOp, class T>
  void combine(std::array<T, kResultLanes>& totals) const {
    uint32_t apart = Body::kIsColumnar ? 1U << job_.teams_bits : 1;
    const uint32_t reach = apart << job_.members_bits;
    RESTRIDE_NO_UNROLL
    for (; apart < smaller(reach, uint32_t{kWarpThreads}); apart *= 2) {
      RESTRIDE_UNROLL
      for (int i = 0; i < kResultLanes; ++i) {
        Packed<sizeof(T)> other = to_packed(totals[i]);
        RESTRIDE_UNROLL
        for (int w = 0; w < other.kWords; ++w) other.words[w] = shuffle_xor(other.words[w], apart);
        totals[i] = compute<kOp>(totals[i], from_packed<T>(other));
      }
    }
    if (apart == reach) return;
    T* const slots = reinterpret_cast<T*>(shared_);
    RESTRIDE_UNROLL
    for (int i = 0; i < kResultLanes; ++i) slots[i * kBlockThreads + thread_] = totals[i];
    block_barrier();
    const T* const first = slots + (thread_ & ~(reach - apart));
    RESTRIDE_UNROLL
    for (int i = 0; i < kResultLanes; ++i) totals[i] = first[i * kBlockThreads];
    RESTRIDE_NO_UNROLL
    for (uint32_t t = apart; t < reach; t += apart) {
      RESTRIDE_UNROLL
      for (int i = 0; i < kResultLanes; ++i)
        totals[i] = compute<kOp>(totals[i], first[i * kBlockThreads + t]);
    }
    block_barrier();
  }

 private:
  uint32_t members() const { return 1U << job_.members_bits; }

  uint64_t offset_of(const int64_t* words, uint32_t index, uint32_t first, uint32_t rank) const {
    uint64_t offset = 0;
    uint32_t d = first;
    RESTRIDE_NO_UNROLL
    for (; d + 1 < first + rank; ++d)
      offset += following<Divisor>(job_)[d].divide(index) * words[kFirstStrideWord + d];
    return offset + index * words[kFirstStrideWord + d];
  }

  template <Access kAccess>
  static Span span(const Cursor& cursor, uint64_t at, int lanes) {
    return {at, kAccess >= Access::kStrided ? cursor.words[kLaneStrideWord] : 0, 0, lanes};
  }

  Table table_;
  const ReductionJob& job_;
  uint8_t* shared_;
  uint32_t thread_;
  uint32_t member_;
  uint32_t result_;
  bool exists_;
};

}  // namespace restride::gpu
