#include "plan/sharding/owner_grid.h"

#include <fmt/core.h>

#include <algorithm>

namespace restride::plan {
namespace {

/// A dimension of the table, cut wherever a shard begins or ends.
struct ShownDim {
  int dim = 0;
  std::vector<Interval> cells;
};

/// The dimensions that are cut, made up to two with outer ones.
std::vector<ShownDim> choose_dims(const Dims& shape, const std::vector<Region>& regions) {
  std::vector<const Region*> pointers(regions.size());
  std::ranges::transform(regions, pointers.begin(), [](const Region& region) { return &region; });
  std::vector<ShownDim> dims(shape.size());
  for (int d = 0; d < shape.size(); ++d) dims[d] = {d, split_at_boundaries(pointers, d, shape[d])};
  for (int d = shape.size() - 1; d >= 0 && dims.size() > 2; --d) {
    if (dims[d].cells.size() == 1) dims.erase(dims.begin() + d);
  }
  return dims;
}

std::vector<int64_t> owners_of(const std::vector<Region>& regions,
                               const std::vector<ShownDim>& shown, const Dims& cell) {
  std::vector<int64_t> owners;
  for (int64_t rank = 0; rank < std::ssize(regions); ++rank) {
    bool holds = product(local_shape(regions[rank])) > 0;
    for (int i = 0; holds && i < std::ssize(shown); ++i) {
      const IndexSet& indices = regions[rank][shown[i].dim];
      const Interval wanted = shown[i].cells[cell[i]];
      holds = indices.count_below(wanted.end) > indices.count_below(wanted.begin);
    }
    if (holds) owners.push_back(rank);
  }
  return owners;
}

std::string label(Interval interval) { return fmt::format("{}:{}", interval.begin, interval.end); }

}  // namespace

OwnerGrid owner_grid(const Sharding& sharding, int64_t max_rows, int64_t max_columns) {
  OwnerGrid grid;
  if (product(sharding.shape()) == 0) return grid;
  std::vector<Region> regions(sharding.num_ranks());
  for (int64_t rank = 0; rank < sharding.num_ranks(); ++rank) regions[rank] = sharding.region(rank);
  const std::vector<ShownDim> shown = choose_dims(sharding.shape(), regions);
  if (shown.empty()) return {"", {""}, {""}, {{owners_of(regions, shown, {})}}};

  Dims counts;
  for (const ShownDim& each : shown) {
    const char* const separator = &each == &shown.back() ? " \\ dim " : ", ";
    grid.corner += (counts.empty() ? "dim " : separator) + std::to_string(each.dim);
    counts.push_back(std::ssize(each.cells));
  }
  const int64_t rows = product(counts) / counts.back();
  const int64_t columns = std::min(counts.back(), max_columns);
  grid.truncated = rows > max_rows || counts.back() > max_columns;
  for (int64_t column = 0; column < columns; ++column)
    grid.column_labels.push_back(label(shown.back().cells[column]));
  for (int64_t row = 0; row < std::min(rows, max_rows); ++row) {
    Dims cell = unravel(row * counts.back(), counts);
    std::string& row_label = grid.row_labels.emplace_back();
    for (int i = 0; i + 1 < cell.size(); ++i)
      row_label += (i > 0 ? ", " : "") + label(shown[i].cells[cell[i]]);
    auto& owners = grid.owners.emplace_back();
    for (; cell.back() < columns; ++cell.back()) owners.push_back(owners_of(regions, shown, cell));
  }
  return grid;
}

}  // namespace restride::plan
