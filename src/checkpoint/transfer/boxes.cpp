#include "checkpoint/transfer/boxes.h"

#include <algorithm>

#include "core/check.h"
#include "core/shape.h"
#include "plan/sharding/sharding.h"

namespace restride::checkpoint {
namespace {

plan::Region region_of_cuts(const Dims& shape, std::span<const Cut> cuts) {
  constexpr int64_t kMaxStridedPieces = 4096;
  plan::Region region = plan::to_region(Box::whole(shape));
  int64_t pieces = 1;
  RESTRIDE_CHECK(cuts.size() <= kMaxDims, "it is cut {} times; the limit is {}", cuts.size(),
                 kMaxDims);
  for (const Cut& cut : cuts) {
    RESTRIDE_CHECK(-shape.size() <= cut.dim && cut.dim < shape.size() && 0 <= cut.index &&
                       cut.index < cut.parts && cut.parts <= INT32_MAX && 1 <= cut.split_factor &&
                       cut.split_factor <= kMaxStridedPieces / pieces,
                   "it has no piece {} of {} along dimension {} with a split factor of {}",
                   cut.index, cut.parts, cut.dim, cut.split_factor);
    pieces *= cut.split_factor;
    plan::IndexSet& indices = region[wrap_dim("cut", cut.dim, shape.size())];
    indices = plan::cut(indices, StridedShard{0, cut.split_factor}, cut.parts, cut.index);
  }
  return region;
}

plan::Region region_of_ranges(const Dims& shape, const TensorPart& part) {
  RESTRIDE_CHECK(std::ssize(part.ranges) == shape.size(), "a piece has ranges in {} dimensions",
                 part.ranges.size());
  plan::Region region(shape.size());
  for (int d = 0; d < shape.size(); ++d) {
    int64_t reached = 0;
    for (const auto& [begin, end] : part.ranges[d]) {
      RESTRIDE_CHECK(reached <= begin && begin <= end && end <= shape[d],
                     "a piece's range {}:{} of dimension {} is out of order or outside it", begin,
                     end, d);
      region[d].append({begin, reached = end});
    }
  }
  return region;
}

}  // namespace

Slabs::Slabs(const Box& box, int64_t max_elements) : box_(box), slab_(box.shape), grid_(box.shape) {
  for (int d = box.shape.size() - 1; d >= 0; --d) {
    slab_[d] = std::clamp<int64_t>(max_elements, 1, std::max<int64_t>(box.shape[d], 1));
    grid_[d] = ceil_div(box.shape[d], slab_[d]);
    max_elements = slab_[d] < box.shape[d] ? 1 : max_elements / slab_[d];
  }
}

Box Slabs::operator[](int64_t index) const {
  Box box{unravel(index, grid_), slab_};
  for (int d = 0; d < grid_.size(); ++d) {
    box.shape[d] = std::min(slab_[d], box_.shape[d] - box.start[d] * slab_[d]);
    box.start[d] = box_.start[d] + box.start[d] * slab_[d];
  }
  return box;
}

std::optional<Box> overlap(const Box& a, const Box& b) {
  Box shared = a;
  for (int d = 0; d < a.shape.size(); ++d) {
    const Interval both = intersect(Interval{a.start[d], a.start[d] + a.shape[d]},
                                    Interval{b.start[d], b.start[d] + b.shape[d]});
    if (both.empty()) return std::nullopt;
    shared.start[d] = both.begin;
    shared.shape[d] = both.size();
  }
  return shared;
}

Box bounds(const plan::Region& region) {
  Box box;
  for (const plan::IndexSet& indices : region) {
    box.start.push_back(indices.intervals().front().begin);
    box.shape.push_back(indices.intervals().back().end - box.start.back());
  }
  return box;
}

Box bounds(const Box& a, const Box& b) {
  Box box = a;
  for (int d = 0; d < a.shape.size(); ++d) {
    box.start[d] = std::min(a.start[d], b.start[d]);
    box.shape[d] = std::max(a.start[d] + a.shape[d], b.start[d] + b.shape[d]) - box.start[d];
  }
  return box;
}

std::vector<Box> boxes_of(const plan::Region& region) {
  std::vector<Box> boxes(1);
  for (const plan::IndexSet& indices : region) {
    for (const Box& outer : std::exchange(boxes, {})) {
      for (const Interval interval : indices.intervals()) {
        Box& box = boxes.emplace_back(outer);
        box.start.push_back(interval.begin);
        box.shape.push_back(interval.size());
      }
    }
  }
  return boxes;
}

std::vector<Box> boxes_of(const Dims& shape, Interval numbers) {
  std::vector<Box> boxes;
  while (!numbers.empty()) {
    Box box{unravel(numbers.begin, shape), Dims::filled(shape.size(), 1)};
    int64_t size = 1;
    for (int d = shape.size() - 1; d >= 0; --d) {
      box.shape[d] = std::min(shape[d] - box.start[d], numbers.size() / size);
      size *= box.shape[d];
      if (box.shape[d] < shape[d]) break;
    }
    boxes.push_back(box);
    numbers.begin += size;
  }
  return boxes;
}

Layout local_view(Layout local, const plan::Region& shard, const Box& box) {
  for (int d = 0; d < box.shape.size(); ++d) {
    local = local.slice(d, shard[d].count_below(box.start[d]),
                        shard[d].count_below(box.start[d] + box.shape[d]));
  }
  return local;
}

plan::Region region_of(const Dims& shape, const TensorPart& part) {
  RESTRIDE_CHECK(try_numel(shape) && try_numel(part.sizes),
                 "sizes are not negative, and multiply to less than 2^58");
  if (!part.start) {
    plan::Region region =
        part.ranges.empty() ? region_of_cuts(shape, part.cuts) : region_of_ranges(shape, part);
    const Dims sizes = plan::local_shape(region);
    RESTRIDE_CHECK(sizes == part.sizes || (product(sizes) == 0 && product(part.sizes) == 0),
                   "a piece has shape {} in place of {}", to_string(part.sizes), to_string(sizes));
    return region;
  }
  // PyTorch puts an empty piece anywhere.
  if (product(part.sizes) == 0 && !shape.empty()) return plan::Region(shape.size());
  bool fits = part.start->size() == shape.size() && part.sizes.size() == shape.size();
  for (int d = 0; fits && d < shape.size(); ++d) {
    fits = 0 <= (*part.start)[d] && (*part.start)[d] <= shape[d] - part.sizes[d];
  }
  RESTRIDE_CHECK(fits, "a piece of shape {} at {} does not lie within it", to_string(part.sizes),
                 to_string(*part.start));
  return plan::to_region({*part.start, part.sizes});
}

}  // namespace restride::checkpoint
