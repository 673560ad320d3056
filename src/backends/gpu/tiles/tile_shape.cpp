#include "backends/gpu/tiles/tile_shape.h"

#include <algorithm>

#include "backends/gpu/kernels/table.h"

namespace restride::gpu {
namespace {

/// What a run's two ends cost, as so many more bytes. Ends inside a sector cost more.
constexpr double kRunEndBytes = 32;
constexpr double kRaggedLoadEndBytes = 48;
constexpr double kRaggedStoreEndBytes = 112;
/// A line that two tiles share is read again if more than so many others run between them.
constexpr double kRereadEndBytes = 128;
constexpr int64_t kCachedTiles = 256;
/// What it costs more to store parts of vectors there.
constexpr double kPartialVectorBytes = 96;
/// What a block's own set-up costs.
constexpr double kBlockBytes = 2048;

/// The destination or the source.
class Side {
 public:
  Side(const Dims& shape, const plan::Operand& operand, Residues residues)
      : shape_(shape),
        strides_(operand.strides_bytes),
        order_(plan::nearest_first(strides_)),
        size_(itemsize(operand.dtype)),
        address_(residues[operand.buffer] + operand.offset_bytes) {}

  /// Extents that take in the nearest dimensions, and an even share of the next.
  std::vector<Dims> prefixes(int64_t most_elements, bool may_overlap) const {
    Dims extents = Dims::filled(shape_.size(), 1);
    std::vector<Dims> all = {extents};
    int64_t inner = 1;
    for (const int d : order_) {
      const int64_t granule = kSectorBytes / alignment_of(strides_[d]);
      const auto add = [&](int64_t extent) {
        extents[d] = std::min(extent, shape_[d]);
        if (inner * extents[d] <= most_elements && extents != all.back()) all.push_back(extents);
      };
      for (int64_t power = 2; power < shape_[d] && inner * power <= most_elements; power *= 2) {
        for (const int64_t wanted : {power, power + power / 2}) {
          const int64_t even = ceil_div(shape_[d], ceil_div(shape_[d], wanted));
          add(even);
          add(round_up(even, granule));
          const int64_t shared = may_overlap ? ceil_div(kVectorBytes - size_, inner * size_) : 0;
          if (shared > 0 && shared < wanted) {
            add(ceil_div(shape_[d] - shared, ceil_div(shape_[d] - shared, wanted - shared)) +
                shared);
          }
        }
      }
      add(shape_[d]);
      inner *= shape_[d];
      if (inner > most_elements) break;
    }
    return all;
  }

  /// The share that the ends of its runs add. Gaps within a sector do not end a run.
  double overhead(const Dims& extents, double ragged_end_bytes) const {
    int64_t run = size_;
    int64_t bits = address_;
    bool is_open = true;
    for (const int d : order_) {
      const int64_t stride = std::abs(strides_[d]);
      const int64_t extent = std::min(extents[d], shape_[d]);
      is_open = is_open && stride <= run + kSectorBytes;
      if (is_open) run += (extent - 1) * stride;
      bits |= is_open ? (extent < shape_[d] ? extent * stride : 0) : stride;
      is_open = is_open && extent == shape_[d];
    }
    return (alignment_of(bits) == kSectorBytes ? kRunEndBytes : ragged_end_bytes) /
           static_cast<double>(run);
  }

  /// Along the nearest dimension that is cut.
  int64_t tiles(const Dims& extents) const {
    const auto cut = std::ranges::find_if(order_, [&](int d) { return extents[d] < shape_[d]; });
    return cut == order_.end() ? 1 : ceil_div(shape_[*cut], extents[*cut]);
  }

 private:
  Dims shape_;
  Dims strides_;
  std::vector<int> order_;
  int64_t size_;
  int64_t address_;
};

/// The destination's exactly consecutive elements within a tile.
struct Run {
  int64_t bytes;
  /// The dimension that cuts it, or -1 if a gap or the box's end does.
  int cut = -1;
  bool has_partial_vectors = false;
};

Run run_of(const TiledBox& box, const Dims& extents, Residues residues) {
  const plan::Operand& destination = box.destination;
  Run run{itemsize(destination.dtype)};
  int d = extents.size() - 1;
  for (; d >= 0 && run.cut < 0 && destination.strides_bytes[d] == run.bytes; --d) {
    run.bytes *= extents[d];
    if (extents[d] < box.shape[d]) run.cut = d;
  }
  int64_t bits = (residues[destination.buffer] + destination.offset_bytes) | run.bytes;
  if (run.cut >= 0) bits |= box.shape[run.cut] * destination.strides_bytes[run.cut];
  for (; d >= 0; --d) bits |= destination.strides_bytes[d];
  run.has_partial_vectors = alignment_of(bits) < kVectorBytes;
  return run;
}

bool has_small_offsets(const Dims& shape, const Dims& extents, const plan::Operand& operand) {
  int64_t room = (int64_t{1} << 31) - 1;
  for (int d = 0; d < shape.size() && room >= 0; ++d) {
    room -= (std::min(extents[d], shape[d]) - 1) * std::abs(operand.strides_bytes[d]);
  }
  return room >= 0;
}

}  // namespace

const Assignment& TiledBox::widest() const {
  return *std::ranges::max_element(parts, {},
                                   [](const Assignment& part) { return part.shape.back(); });
}

const plan::Operand& leading_operand(const Assignment& assignment) {
  // One that the destination's order does not suit comes first, and then the largest.
  const auto rank = [&](const plan::Operand& input) {
    const bool is_transposed =
        plan::nearest_first(input.strides_bytes)[0] + 1 < assignment.shape.size();
    return std::pair(is_transposed && !assignment.is_repeated(input),
                     plan::distinct_bytes(assignment.shape, input));
  };
  return assignment.inputs.empty() ? assignment.outputs[0]
                                   : *std::ranges::max_element(assignment.inputs, {}, rank);
}

bool has_small_offsets(const TiledBox& box, const Dims& extents) {
  return has_small_offsets(box.shape, extents, box.destination) &&
         std::ranges::all_of(box.parts, [&](const Assignment& part) {
           return std::ranges::all_of(part.inputs, [&](const plan::Operand& input) {
             return has_small_offsets(part.shape, extents, input);
           });
         });
}

TileOverlap overlap_of(const TiledBox& box, const Dims& extents, Residues residues) {
  const Run run = run_of(box, extents, residues);
  if (!run.has_partial_vectors || run.cut < 0) return {};
  const int64_t steps = ceil_div(kVectorBytes - itemsize(box.destination.dtype),
                                 box.destination.strides_bytes[run.cut]);
  return 4 * steps <= extents[run.cut] ? TileOverlap{run.cut, steps} : TileOverlap();
}

Dims choose_tile(const TiledBox& box, Residues residues, int64_t most_bytes) {
  const int64_t size = itemsize(box.destination.dtype);
  Dims least = Dims::filled(box.shape.size(), 1);
  if (box.parts.size() > 1) least.back() = box.shape.back();
  const int64_t most_elements = std::max(most_bytes / size, least.back());
  if (product(box.shape) <= most_elements && has_small_offsets(box, box.shape)) return box.shape;

  const Assignment& widest = box.widest();
  const Side destination(box.shape, box.destination, residues);
  const Side source(widest.shape, leading_operand(widest), residues);
  const std::vector<Dims> for_source = source.prefixes(most_elements, false);
  Dims best = least;
  double best_cost = 1e300;
  for (const Dims& first : destination.prefixes(most_elements, true)) {
    for (const Dims& second : for_source) {
      Dims extents = least;
      for (int d = 0; d < least.size(); ++d) extents[d] = std::max({least[d], first[d], second[d]});
      const int64_t elements = product(extents);
      if (elements > most_elements) continue;
      const Run run = run_of(box, extents, residues);
      const TileOverlap overlap = overlap_of(box, extents, residues);
      double ragged_ends =
          run.has_partial_vectors ? kPartialVectorBytes / static_cast<double>(run.bytes) : 0;
      double covered = 1;
      for (int d = 0; d < least.size(); ++d) {
        const int64_t shared = d == overlap.dim ? overlap.steps : 0;
        const int64_t tiles = ceil_div(box.shape[d] - shared, extents[d] - shared);
        covered *= static_cast<double>(tiles * extents[d]) / static_cast<double>(box.shape[d]);
        if (shared > 0) ragged_ends /= static_cast<double>(tiles);
      }
      // What two tiles both cover comes from the cache the second time.
      const bool is_far =
          source.tiles(extents) > kFewTiles && destination.tiles(extents) > kCachedTiles;
      const double cost = destination.overhead(extents, kRaggedStoreEndBytes) +
                          source.overhead(extents, is_far ? kRereadEndBytes : kRaggedLoadEndBytes) +
                          ragged_ends + kBlockBytes / static_cast<double>(elements * size) +
                          (covered - 1) / 2;
      if (cost < best_cost && has_small_offsets(box, extents)) {
        best = extents;
        best_cost = cost;
      }
    }
  }
  return best;
}

}  // namespace restride::gpu
