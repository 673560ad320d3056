#include "plan/move/cover.h"

#include <algorithm>

namespace restride::plan {
namespace {

class CoverSearch {
 public:
  CoverSearch(const Dims& shape, std::span<const Region* const> shards)
      : shape_(shape), shards_(shards), box_(Box::whole(shape)) {}

  /// `holders` are the shards that contain `box_` in the dimensions before `dim`.
  void search(int dim, const std::vector<size_t>& holders) {
    if (holders.empty()) {
      cover.gap = box_;
    } else if (dim == shape_.size()) {
      cover.cells.push_back({box_, holders[0]});
      if (holders.size() > 1) cover.partial_overlap = {holders[0], holders[1]};
      cover.too_fragmented = cover.cells.size() > Cover::kMaxCells;
    } else {
      split(dim, holders);
    }
  }

  Cover cover;

 private:
  void split(int dim, const std::vector<size_t>& holders) {
    std::vector<const Region*> regions;
    regions.reserve(holders.size());
    for (const size_t shard : holders) regions.push_back(shards_[shard]);
    const std::vector<Interval> slices = split_at_boundaries(regions, dim, shape_[dim]);
    std::vector<std::vector<size_t>> holders_of(slices.size());
    for (const size_t shard : holders) {
      for (const Interval interval : (*shards_[shard])[dim].intervals()) {
        auto slice = std::ranges::lower_bound(slices, interval.begin, {}, &Interval::begin);
        for (; slice != slices.end() && slice->end <= interval.end; ++slice) {
          holders_of[slice - slices.begin()].push_back(shard);
        }
      }
    }
    for (size_t i = 0; i < slices.size() && !cover.gap && !cover.too_fragmented; ++i) {
      box_.start[dim] = slices[i].begin;
      box_.shape[dim] = slices[i].size();
      search(dim + 1, holders_of[i]);
    }
    box_.start[dim] = 0;
    box_.shape[dim] = shape_[dim];
  }

  const Dims& shape_;
  std::span<const Region* const> shards_;
  Box box_;
};

}  // namespace

Cover find_cover(const Dims& shape, std::span<const Region* const> shards) {
  if (product(shape) == 0) return {};
  std::vector<size_t> distinct;
  for (size_t i = 0; i < shards.size(); ++i) {
    if (product(local_shape(*shards[i])) > 0) distinct.push_back(i);
  }
  const auto region_of = [&](size_t i) -> const Region& { return *shards[i]; };
  std::ranges::stable_sort(distinct, {}, region_of);
  distinct.erase(std::ranges::unique(distinct, {}, region_of).begin(), distinct.end());
  CoverSearch search(shape, shards);
  search.search(0, distinct);
  return std::move(search.cover);
}

}  // namespace restride::plan
