#pragma once

// The table of one launch, as the host writes it and kernels read it. It is position-independent:
// each `..._at` counts bytes from the table's start. The slots follow its header.

#include <cstdint>

namespace restride::gpu {

inline constexpr uint32_t kBlockThreads = 256;
inline constexpr uint32_t kWarpThreads = 32;
inline constexpr uint32_t kBlockWarps = kBlockThreads / kWarpThreads;
inline constexpr int kVectorBytes = 16;

/// How a kernel reaches the elements of one vector.
enum class Access : uint8_t {
  kAligned,    // consecutive: one load or store
  kShifted,    // consecutive at any address: aligned loads around it, or a partial store
  kBroadcast,  // one element serves all
  kStrided,    // element by element
  kUnaligned,  // byte by byte
};

/// Divides numbers below 2^31 with a multiplication.
struct Divisor {
  uint32_t size;
  uint32_t magic;
  uint32_t shift;

  /// Leaves the quotient in `number`, and gives the remainder.
  uint32_t divide(uint32_t& number) const {
    const uint32_t whole = number;
    number = (static_cast<uint32_t>(uint64_t{whole} * magic >> 32) + whole) >> shift;
    return whole - number * size;
  }
};

/// Blocks run in rounds, and each round takes the same share of every job. So jobs that read the
/// same bytes, or write neighbouring ones, meet in the cache.
struct TableHeader {
  Divisor round;
  uint32_t num_slots;
};

/// A job's blocks within a round.
struct Slot {
  uint32_t first;
  uint32_t job_at;
  /// Blocks per round, times 2^32.
  uint64_t rate;
};

inline constexpr uint32_t kTiledJob = ~uint32_t{0};

struct JobHeader {
  uint32_t blocks;
  /// The kernel's body for a RowJob or a ReductionJob, or kTiledJob.
  uint32_t body;
};

/// Outputs come first. Each operand is `stride` words: these, and then its strides.
enum OperandWord : uint8_t { kAddressWord, kLaneStrideWord, kFirstStrideWord };

struct Arguments {
  uint32_t num_operands;
  uint32_t stride;
  uint32_t operands_at;
  /// 16 bytes each.
  uint32_t constants_at;
};

/// A thread takes one vector of a row, and repeats that a few times along one dimension. An
/// operand's strides are that of a repeat, and then one for each of the `rank` Divisors that follow
/// the job, innermost first.
struct alignas(8) RowJob {
  JobHeader header;
  Arguments arguments;
  uint32_t threads;
  Divisor row_threads;
  uint32_t rank;
  int32_t row_length;
  int32_t repeats;
  /// The size of the dimension that the repeats are along, or 0 for the row.
  int32_t repeat_size;
  /// The rows between two groups of repeats, and the number of such groups.
  Divisor group_rows;
  Divisor groups;
  /// A ragged row's vectors count from the boundary that this mask finds before its start.
  uint32_t boundary_mask;
};

/// A *team* of threads takes one result of the reductions, and its members take the terms in turns.
/// Divisors follow the job: for the kept dimensions and then for the reduced ones, each innermost
/// first. An operand has a stride for each.
struct alignas(8) ReductionJob {
  JobHeader header;
  Arguments arguments;
  /// One of these two counts vectors: the results if it is columnar, and else the terms.
  uint32_t results;
  uint32_t terms;
  /// A block has 2^teams_bits teams of 2^members_bits threads.
  uint32_t teams_bits;
  uint32_t members_bits;
  uint32_t kept_rank;
  uint32_t reduced_rank;
};

struct GridDim {
  Divisor tiles;
  uint32_t step;
  /// The last tile moves back to here, so that every tile is whole.
  int64_t last_start;
};

/// An item's offsets within a tile are sums, over levels, of a quotient of its number times a step.
/// With sizes (5, 3) and strides (100, 4), n is at n * 4 + n / 3 * 88. No remainder is needed, and
/// numbers are below 2^16, so a quotient is one multiplication.
struct alignas(8) TileLevel {
  /// The first level's quotient is the number itself.
  uint32_t reciprocal;
  uint32_t image_step;
  /// Along the run.
  uint32_t position_step;
};

inline uint32_t small_quotient(uint32_t number, uint32_t reciprocal) {
  return static_cast<uint32_t>(uint64_t{number} * reciprocal >> 32);
}

/// The image starts this far into shared memory and ends this far from its end, for shifted loads.
inline constexpr uint32_t kImageMargin = 2 * kVectorBytes;

/// A move's share of a tile. Its vectors lie along a run that suits its sources, and are scattered
/// into the image; a run's last vector moves back until it is whole. An operand's strides are the
/// grid's, and then a step for each of the TileLevels that follow the part. Operand 0 is the image.
struct alignas(8) TilePart {
  Arguments arguments;
  uint32_t body;
  uint32_t threads;
  uint32_t items;
  uint32_t levels;
  uint32_t last_position;
  uint32_t image_offset;
  uint32_t lane_step;
  /// A run may cross rows of the image: after every `inner` lanes, it goes `wrap_step` further.
  uint32_t wrap_step;
  uint32_t inner;
  uint32_t inner_reciprocal;
  /// Bits 0, inner, 2 inner, ..., or 0 if the run never wraps.
  uint32_t wraps;
};

/// A warp's share of a part.
struct WarpTask {
  uint32_t part_at;
  uint32_t first_thread;
};

/// A block builds an image of a box of the destination in shared memory, and then writes its runs.
/// The destination's words are laid out as a part's operand's, for the TileLevels that follow.
struct alignas(8) TileJob {
  JobHeader header;
  uint32_t grid_rank;
  uint32_t grid_at;
  /// Warp w takes tasks w, w + kBlockWarps, and so on.
  uint32_t num_tasks;
  uint32_t tasks_at;
  uint32_t destination_at;
  uint32_t runs;
  uint32_t run_bytes;
  uint32_t run_vectors;
  uint32_t levels;
  uint32_t has_partial_vectors;
  /// If not 0, tiles overlap along GridDim `overlaps - 1`, and only its ends have partial vectors.
  uint32_t overlaps;
};

struct Table {
  const uint8_t* bytes;

  template <class T>
  const T* at(uint32_t offset) const {
    return reinterpret_cast<const T*>(bytes + offset);
  }
  const int64_t* operand(const Arguments& arguments, uint32_t index) const {
    return at<int64_t>(arguments.operands_at) + index * arguments.stride;
  }
};

template <class T, class Head>
const T* following(const Head& head) {
  return reinterpret_cast<const T*>(&head + 1);
}

}  // namespace restride::gpu
