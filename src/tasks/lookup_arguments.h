#pragma once

// What the lookup kernels share with the CPU's vector versions of them.

#include "tasks/pooling.h"

namespace restride::tasks {

/// Some of one feature's bags. Without pooling, each id is a bag.
struct LookupBatch {
  Feature feature;
  Range bags;
  /// A bag's row of the output is its number plus this.
  int64_t row_shift = 0;
};

/// What a bag's sum is multiplied by.
inline float pooling_factor(bool is_mean, int64_t length) {
  return is_mean && length > 0 ? 1 / static_cast<float>(length) : 1;
}

/// What all lookups take. With pooling, an item is a stretch of one feature's bags, and without it
/// a stretch of all the ids.
struct LookupArguments {
  /// Without these, `tables` describes them.
  const Feature* features = nullptr;
  PackedTables tables{};
  int64_t num_features = 0;
  int64_t batch_size = 0;
  Ints offsets{};
  BagIds bag{};
  int64_t num_ids = 0;
  bool pools = true;
  Floats out{};
  int64_t out_pitch = 0;
  Grid grid{};

  template <class Team>
  Feature feature(const Team& team, int64_t t) const {
    return features != nullptr ? features[t] : tables.describe(team, t, num_features, bag.float8);
  }

  template <class Team>
  LookupBatch pooled_batch(const Team& team, int64_t item) const {
    const int64_t t = item / grid.count;
    const int64_t shift = t * batch_size;
    const Range bags = grid[item - t * grid.count];
    return {feature(team, t), {shift + bags.begin, shift + bags.end}, -shift};
  }

  template <class Team, class Visit>
  void for_each_unpooled_batch(const Team& team, int64_t item, const Visit& visit) const {
    const auto start = [&](int64_t t) { return offsets[t * batch_size]; };
    for_each_segment(start, num_features + 1, grid[item], [&](int64_t t, Range part) {
      if (!is_below(t, num_features)) return;
      const LookupBatch batch{feature(team, t), part};
      if (batch.feature.width > 0) visit(batch);
    });
  }

  /// The output's element for a bag's first column.
  int64_t place_of(const LookupBatch& batch, int64_t number) const {
    return (number + batch.row_shift) * out_pitch + batch.feature.column;
  }

  bool is_bag(Range range) const {
    return 0 <= range.begin && range.begin <= range.end && range.end <= num_ids;
  }

  /// None, if its offsets are bad.
  template <class Team>
  Range ids_of(const Team& team, int64_t number) const {
    if (!pools) return {number, number + 1};
    const Range range{offsets[number], offsets[number + 1]};
    if (is_bag(range)) return range;
    const bool is_first = !is_below(range.begin, num_ids + 1);
    const bool falls = !is_first && range.end < range.begin;
    team.report(falls ? Rule::kOffsetOrder : Rule::kOffset, is_first ? number : number + 1,
                is_first ? range.begin : range.end, falls ? range.begin : num_ids);
    return {};
  }

  template <class Team>
  void report_id(const Team& team, const Feature& own, int64_t place) const {
    team.report(Rule::kId, own.number, bag.ids[place], own.table_rows);
  }

  template <class Team>
  void check_ids(const Team& team, const Feature& own, Range range) const {
    RESTRIDE_NO_UNROLL
    for (int64_t i = range.begin + team.lane; i < range.end; i += Team::kSize) {
      if (!own.has_id(bag.ids[i]) && bag.ids[i] != -1) report_id(team, own, i);
    }
  }

  /// Column by column, for a table without parts.
  template <class Team>
  void run_plainly(const Team& team, const LookupBatch& batch) const {
    const Feature& own = batch.feature;
    RESTRIDE_NO_UNROLL
    for (int64_t number = batch.bags.begin; number < batch.bags.end; ++number) {
      const Range range = ids_of(team, number);
      RESTRIDE_NO_UNROLL
      for (int column = team.lane; column < own.width; column += Team::kSize) {
        float sum = 0;
        RESTRIDE_NO_UNROLL
        for (int64_t i = range.begin; i < range.end; ++i) {
          if (!own.has_id(bag.ids[i])) continue;
          sum = add_value<Team>(sum, bag.weights != nullptr ? bag.weights[i] : 1, own.type,
                                own.rows + own.row_of(bag.ids[i]) * own.pitch, column, bag.float8);
        }
        out.set(team, place_of(batch, number) + column,
                sum * pooling_factor(own.is_mean, range.size()));
      }
    }
  }
};

}  // namespace restride::tasks
