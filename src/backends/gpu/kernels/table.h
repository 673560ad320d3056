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
  /// The kernel's body for a RowJob, or kTiledJob.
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
  /// Which Divisor counts groups of repeats, or kAlongRow.
  uint32_t repeat_dim;
  int32_t repeat_size;
  /// A ragged row's vectors count from the boundary that this mask finds before its start.
  uint32_t boundary_mask;
};

inline constexpr uint32_t kAlongRow = ~uint32_t{0};

struct GridDim {
  Divisor tiles;
  uint32_t step;
  /// The last tile moves back to here, so that every tile is whole.
  int64_t last_start;
};

struct TileDim {
  Divisor size;
  uint32_t image_stride;
};

/// The image starts this far into shared memory and ends this far from its end, for shifted loads.
inline constexpr uint32_t kImageMargin = 2 * kVectorBytes;

/// A move's share of a tile. Its vectors lie along a run that suits its sources, and are scattered
/// into the image. An operand's strides are the grid's, and then one for each of the `rank`
/// TileDims that follow the part. Operand 0 stands for the image.
struct alignas(8) TilePart {
  Arguments arguments;
  uint32_t body;
  uint32_t first_warp;
  uint32_t warps;
  uint32_t items;
  /// Items count this many vectors of a run, then the TileDims, then the run's further groups.
  Divisor group;
  uint32_t rank;
  int32_t run_length;
  /// Element i of a run is `i / inner` outer steps and `i % inner` inner steps into the image.
  Divisor inner;
  uint32_t inner_step;
  uint32_t outer_step;
  /// Bits 0, inner, 2 inner, ...
  uint32_t wraps;
  uint32_t image_offset;
};

/// A block builds an image of a box of the destination in shared memory, and then writes its runs.
/// The destination's words are laid out as a part's operand's, for the TileDims that follow.
struct alignas(8) TileJob {
  JobHeader header;
  uint32_t grid_rank;
  uint32_t grid_at;
  uint32_t num_parts;
  /// Each part's own offset.
  uint32_t parts_at;
  uint32_t destination_at;
  uint32_t runs;
  uint32_t run_bytes;
  Divisor run_vectors;
  uint32_t rank;
  uint32_t has_partial_vectors;
  /// If not 0, tiles overlap along the first GridDim and meet at the boundaries that this finds.
  uint32_t seam_mask;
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
