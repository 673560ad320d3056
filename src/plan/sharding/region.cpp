#include "plan/sharding/region.h"

#include <fmt/core.h>

#include <algorithm>

namespace restride::plan {
namespace {

/// Calls `visit(shared, start_in_a, start_in_b)` for each overlap of two intervals, in order.
template <class Visitor>
void merge_walk(const IndexSet& a, const IndexSet& b, const Visitor& visit) {
  auto i = a.intervals().begin();
  auto j = b.intervals().begin();
  int64_t passed_a = 0;
  int64_t passed_b = 0;
  while (i != a.intervals().end() && j != b.intervals().end()) {
    if (const Interval shared = intersect(*i, *j); !shared.empty()) {
      visit(shared, passed_a + shared.begin - i->begin, passed_b + shared.begin - j->begin);
    }
    if (i->end < j->end) {
      passed_a += (i++)->size();
    } else {
      passed_b += (j++)->size();
    }
  }
}

}  // namespace

void IndexSet::append(Interval interval) {
  if (interval.empty()) return;
  size_ += interval.size();
  if (!intervals_.empty() && intervals_.back().end == interval.begin) {
    intervals_.back().end = interval.end;
  } else {
    intervals_.push_back(interval);
  }
}

void IndexSet::append(const IndexSet& later) {
  for (const Interval interval : later.intervals_) append(interval);
}

IndexSet IndexSet::take(Interval local) const {
  IndexSet result;
  int64_t passed = 0;
  for (const Interval interval : intervals_) {
    const int64_t shift = interval.begin - passed;
    result.append(intersect(interval, {local.begin + shift, local.end + shift}));
    passed += interval.size();
  }
  return result;
}

int64_t IndexSet::count_below(int64_t index) const {
  int64_t count = 0;
  for (const Interval interval : intervals_) count += intersect(interval, {0, index}).size();
  return count;
}

std::vector<SharedRun> shared_runs(const IndexSet& a, const IndexSet& b) {
  std::vector<SharedRun> runs;
  merge_walk(a, b, [&](Interval shared, int64_t in_a, int64_t in_b) {
    if (!runs.empty() && runs.back().start_in_a + runs.back().size == in_a &&
        runs.back().start_in_b + runs.back().size == in_b) {
      runs.back().size += shared.size();
    } else {
      runs.push_back({in_a, in_b, shared.size()});
    }
  });
  return runs;
}

IndexSet intersect(const IndexSet& a, const IndexSet& b) {
  IndexSet result;
  merge_walk(a, b, [&](Interval shared, int64_t, int64_t) { result.append(shared); });
  return result;
}

Region to_region(const Box& box) {
  Region region;
  region.reserve(box.shape.size());
  for (int d = 0; d < box.shape.size(); ++d) {
    region.emplace_back(Interval{box.start[d], box.start[d] + box.shape[d]});
  }
  return region;
}

Dims local_shape(const Region& region) {
  Dims shape;
  for (const IndexSet& indices : region) shape.push_back(indices.size());
  return shape;
}

Region intersect(const Region& a, const Region& b) {
  Region result(a.size());
  for (size_t d = 0; d < a.size(); ++d) result[d] = intersect(a[d], b[d]);
  return result;
}

bool is_single_box(const Region& region) {
  return product(local_shape(region)) == 0 ||
         std::ranges::all_of(region, [](const IndexSet& s) { return s.intervals().size() == 1; });
}

std::vector<Interval> split_at_boundaries(std::span<const Region* const> regions, int dim,
                                          int64_t extent) {
  std::vector<int64_t> points = {0, extent};
  for (const Region* region : regions) {
    for (const Interval interval : (*region)[dim].intervals()) {
      points.insert(points.end(), {interval.begin, interval.end});
    }
  }
  std::ranges::sort(points);
  std::vector<Interval> cells;
  for (size_t i = 1; i < points.size(); ++i) {
    if (points[i - 1] < points[i]) cells.push_back({points[i - 1], points[i]});
  }
  return cells;
}

std::string to_string(const Region& region) {
  std::string text = "[";
  for (const IndexSet& indices : region) {
    if (&indices != region.data()) text += ", ";
    if (indices.size() == 0) text += "none";
    for (const Interval& interval : indices.intervals()) {
      if (&interval != indices.intervals().data()) text += ' ';
      text += fmt::format("{}:{}", interval.begin, interval.end);
    }
  }
  return text + "]";
}

void for_each_shared_box(const Region& a, const Region& b, SharedBoxVisitor visit) {
  std::array<std::vector<SharedRun>, kMaxDims> runs;
  std::array<const std::vector<SharedRun>*, kMaxDims> pointers{};
  for (size_t d = 0; d < a.size(); ++d) {
    runs[d] = shared_runs(a[d], b[d]);
    pointers[d] = &runs[d];
  }
  for_each_shared_box(std::span(pointers.data(), a.size()), visit);
}

void for_each_shared_box(std::span<const std::vector<SharedRun>* const> runs,
                         SharedBoxVisitor visit) {
  Dims counts;
  for (const std::vector<SharedRun>* of_dim : runs) counts.push_back(std::ssize(*of_dim));
  if (product(counts) == 0) return;
  Dims index = Dims::filled(counts.size(), 0);
  Dims shape = index;
  Dims in_a = index;
  Dims in_b = index;
  do {
    for (int d = 0; d < counts.size(); ++d) {
      const SharedRun& run = (*runs[d])[index[d]];
      shape[d] = run.size;
      in_a[d] = run.start_in_a;
      in_b[d] = run.start_in_b;
    }
    visit(shape, in_a, in_b);
  } while (next_index(index, counts));
}

}  // namespace restride::plan
