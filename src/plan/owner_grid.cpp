#include "plan/owner_grid.h"

#include <fmt/core.h>

#include <algorithm>

namespace restride {
namespace {

bool contains(const IndexSet& indices, int64_t index) {
  return indices.count_below(index + 1) > indices.count_below(index);
}

std::string label(Interval interval) { return fmt::format("{}:{}", interval.begin, interval.end); }

}  // namespace

OwnerGrid owner_grid(const Sharding& sharding, int64_t max_rows, int64_t max_columns) {
  OwnerGrid grid;
  const int ndim = sharding.shape().size();
  if (product(sharding.shape()) == 0) return grid;
  std::vector<Region> regions;
  std::vector<const Region*> pointers;
  regions.reserve(sharding.num_ranks());
  for (int64_t rank = 0; rank < sharding.num_ranks(); ++rank) {
    pointers.push_back(&regions.emplace_back(sharding.region(rank)));
  }
  std::vector<std::vector<Interval>> cells;
  std::vector<int> shown;  // the dimensions that are cut, made up to two with outer ones
  for (int d = 0; d < ndim; ++d) {
    cells.push_back(split_at_boundaries(pointers, d, sharding.shape()[d]));
    if (cells[d].size() > 1) shown.push_back(d);
  }
  for (int d = 0; d < ndim && shown.size() < 2; ++d) {
    if (cells[d].size() == 1) shown.push_back(d);
  }
  std::ranges::sort(shown);

  Dims counts;
  for (const int d : shown) {
    counts.push_back(std::ssize(cells[d]));
    grid.corner += (d == shown.front()  ? "dim "
                    : d == shown.back() ? " \\ dim "
                                        : ", ") +
                   std::to_string(d);
  }
  if (counts.empty()) counts = {1};
  const int64_t columns = counts.back();
  const int64_t rows = product(counts) / columns;
  grid.truncated = rows > max_rows || columns > max_columns;
  for (int64_t row = 0; row < std::min(rows, max_rows); ++row) {
    Dims index = unravel(row * columns, counts);
    std::string& row_label = grid.row_labels.emplace_back();
    for (int i = 0; i + 1 < std::ssize(shown); ++i) {
      row_label += (i > 0 ? ", " : "") + label(cells[shown[i]][index[i]]);
    }
    auto& row_owners = grid.owners.emplace_back();
    for (; index.back() < std::min(columns, max_columns); ++index.back()) {
      if (row == 0)
        grid.column_labels.push_back(shown.empty() ? "" : label(cells[shown.back()][index.back()]));
      std::vector<int64_t>& owners = row_owners.emplace_back();
      for (int64_t rank = 0; rank < std::ssize(regions); ++rank) {
        bool holds = product(local_shape(regions[rank])) > 0;
        for (int i = 0; holds && i < std::ssize(shown); ++i) {
          holds = contains(regions[rank][shown[i]], cells[shown[i]][index[i]].begin);
        }
        if (holds) owners.push_back(rank);
      }
    }
  }
  return grid;
}

}  // namespace restride
