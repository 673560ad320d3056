#pragma once

// The repairs of bounds_check_indices, with FBGEMM's count of them.

#include "tasks/team.h"

namespace restride::tasks {

/// One item. Each repair depends on the one before, so one thread makes them, if there are any.
struct RepairOffsets {
  static constexpr const char* kName = "RepairOffsets";
  /// From CheckOffsets.
  const int64_t* verdicts = nullptr;
  int64_t num_verdicts = 0;
  Ints offsets;
  int64_t num_bags = 0;
  int64_t num_ids = 0;
  /// Set to the number of repairs, if there is one.
  int64_t* counter = nullptr;

  template <class Team>
  void run(const Team& team, int64_t /*item*/) const {
    int64_t found = 0;
    for (int64_t i = team.lane; i < num_verdicts; i += Team::kSize) found |= verdicts[i];
    found = team.most(found);
    if (!team.is_first()) return;
    int64_t repairs = 0;
    const auto count = [&](Rule rule, int64_t i, int64_t limit) {
      if (repairs++ == 0 && counter != nullptr) team.warn(rule, i, offsets[i], limit);
    };
    if (offsets[num_bags] != num_ids) {
      count(Rule::kLastOffset, num_bags, num_ids);
      offsets.set(num_bags, num_ids);
    }
    for (int64_t bag = 0; found != 0 && bag < num_bags; ++bag) {
      const int64_t begin = clamped(offsets[bag], 0, num_ids);
      const int64_t end = clamped(offsets[bag + 1], begin, num_ids);
      if (begin != offsets[bag]) {
        count(Rule::kOffset, bag, num_ids);
      } else if (end != offsets[bag + 1]) {
        const bool falls = end > offsets[bag + 1];
        count(falls ? Rule::kOffsetOrder : Rule::kOffset, bag + 1, falls ? begin : num_ids);
      }
      offsets.set(bag, begin);
      offsets.set(bag + 1, end);
    }
    if (counter != nullptr) *counter = repairs;
  }
};

/// An item is a stretch of the ids. -1 is a pruned id, and legal.
struct CheckIds {
  static constexpr const char* kName = "CheckIds";
  Ints ids;
  Ints offsets;
  int64_t num_bags = 0;
  /// Of the features, among the bags.
  Boundaries features;
  Ints num_rows;
  /// Bad ids become 0, instead of being reported.
  bool repairs = false;
  int64_t* counter = nullptr;
  Grid grid;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const auto start = [&](int64_t t) { return offsets[clamped(features[t], 0, num_bags)]; };
    for_each_segment(start, features.count, grid[item], [&](int64_t feature, Range part) {
      if (!is_below(feature, features.count - 1)) return;
      if (ids.is_wide) {
        check<int64_t>(team, feature, part);
      } else {
        check<int32_t>(team, feature, part);
      }
    });
  }

  template <class Int, class Team>
  void check(const Team& team, int64_t feature, Range part) const {
    auto* const all = static_cast<Int*>(ids.data);
    const int64_t rows = larger<int64_t>(num_rows[feature], 0);
    const int64_t widest = sizeof(Int) == 4 ? 0x7FFFFFFF : rows;
    const auto last = static_cast<Int>(smaller(rows - 1, widest));
    // Without a branch, so that it vectorizes: a sign bit is set if an id is below -1 or past the
    // last row.
    Int signs = 0;
    for (int64_t i = part.begin + team.lane; i < part.end; i += Team::kSize) {
      signs |= static_cast<Int>(wrapping_add(all[i], 1) | wrapping_sub(last, all[i]));
    }
    int64_t found = 0;
    for (int64_t i = part.begin + team.lane; signs < 0 && i < part.end; i += Team::kSize) {
      if (all[i] == -1 || is_below(all[i], rows)) continue;
      if (!repairs) return team.report(Rule::kId, feature, all[i], rows);
      if (found++ == 0 && counter != nullptr) team.warn(Rule::kId, feature, all[i], rows);
      all[i] = 0;
    }
    if (found > 0 && counter != nullptr) Team::add(counter, found);
  }
};

}  // namespace restride::tasks
