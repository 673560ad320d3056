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

  /// For an operand that is the same for all teams; `move_to_team` then does the rest.
  Cursor origin(uint32_t operand) const {
    const int64_t* const words = table_.operand(job_.arguments, operand);
    return {static_cast<uint64_t>(words[kAddressWord]), 0, words};
  }

  template <class... Cursors>
  void move_to_team(Cursors&... cursors) const {
    uint32_t rest = result_;
    uint32_t d = 0;
    RESTRIDE_NO_UNROLL
    for (; d + 1 < job_.kept_rank; ++d) {
      const uint64_t index = following<Divisor>(job_)[d].divide(rest);
      ((cursors.base += index * cursors.words[kFirstStrideWord + d]), ...);
    }
    ((cursors.base += uint64_t{rest} * cursors.words[kFirstStrideWord + d]), ...);
  }

  uint64_t address(const Cursor& cursor, uint32_t term) const {
    const int64_t* const strides = cursor.words + kFirstStrideWord;
    uint64_t at = cursor.base;
    uint32_t d = job_.kept_rank;
    if constexpr (!Body::kIsFlat) {
      RESTRIDE_NO_UNROLL
      for (; d + 1 < job_.kept_rank + job_.reduced_rank; ++d)
        at += following<Divisor>(job_)[d].divide(term) * strides[d];
    }
    return at + term * strides[d];
  }

  template <int kSize, Access kAccess>
  auto fetch(const Cursor& cursor, uint32_t round, int u) const {
    std::array<Fetched<kSize, kLanes, kAccess>, 1> vector{};
    vector[0].fetch(vector_at<kSize, kAccess>(cursor, round + u * members()));
    return vector;
  }

  /// A whole round.
  template <int kSize, Access kAccess>
  auto fetch(const Cursor& cursor, uint32_t round) const {
    std::array<Fetched<kSize, kLanes, kAccess>, Body::kUnroll> vectors{};
    RESTRIDE_UNROLL
    for (int u = 0; u < Body::kUnroll; ++u) {
      if (has(round, u)) vectors[u].fetch(vector_at<kSize, kAccess>(cursor, round + u * members()));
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
        vector_at<kBytes / kLanes, kAccess>(cursor, round + u * members()), vector[0]);
  }

  template <Access kAccess, int kBytes>
  void store_once(const Cursor& cursor, const Batch<kBytes, 1>& vector) const {
    if (!exists_ || member_ != 0) return;
    store_vector<kBytes / kResultLanes, kAccess>(span<kAccess>(cursor, cursor.base, kResultLanes),
                                                 vector[0]);
  }

  /// Gives the first member the totals of its team, or all members. All threads of the block call
  /// it.
  template <Pointwise kOp, bool kToAll, class T>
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
    for (uint32_t t = apart; t < (kToAll || member_ == 0 ? reach : 0); t += apart) {
      RESTRIDE_UNROLL
      for (int i = 0; i < kResultLanes; ++i)
        totals[i] = compute<kOp>(totals[i], first[i * kBlockThreads + t]);
    }
    block_barrier();
  }

 private:
  uint32_t members() const { return 1U << job_.members_bits; }

  template <int kSize, Access kAccess>
  Span vector_at(const Cursor& cursor, uint32_t term) const {
    constexpr bool kIsRun =
        Body::kIsFlat && !Body::kIsColumnar && kLanes > 1 && kAccess == Access::kAligned;
    return span<kAccess>(
        cursor, kIsRun ? cursor.base + uint64_t{term} * (kSize * kLanes) : address(cursor, term),
        kLanes);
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
