#pragma once

#include "tasks/pooling.h"

namespace restride::tasks {

/// Some of one feature's bags. Without pooling, each id is a bag.
struct LookupBatch {
  Feature feature;
  Range bags;
  /// A bag's row of the output is its number plus this.
  int64_t row_shift = 0;
};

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

  template <class Team, class Visit>
  void for_each_batch(const Team& team, int64_t item, const Visit& visit) const {
    // One call of `visit`, which is large, serves both: with pooling there is one segment.
    const int64_t first = pools ? item / grid.count : 0;
    const int64_t shift = first * batch_size;
    const auto start = [&](int64_t t) { return pools ? 0 : offsets[t * batch_size]; };
    for_each_segment(
        start, pools ? 1 : num_features + 1, grid[item - first * grid.count],
        [&](int64_t t, Range part) {
          if (!is_below(t, num_features)) return;
          visit(LookupBatch{
              feature(team, first + t), {shift + part.begin, shift + part.end}, -shift});
        });
  }

  /// None, if its offsets are bad.
  template <class Team>
  Range ids_of(const Team& team, int64_t number) const {
    if (!pools) return {number, number + 1};
    const Range range{offsets[number], offsets[number + 1]};
    if (0 <= range.begin && range.begin <= range.end && range.end <= num_ids) return range;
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
    for (int64_t i = range.begin; i < range.end; ++i) {
      const bool exists = own.row_of(bag.ids[i]) < static_cast<uint64_t>(own.num_rows);
      if (!exists && bag.ids[i] != -1) return report_id(team, own, i);
    }
  }
};

/// What a bag's sum is multiplied by.
inline float pooling_factor(bool is_mean, int64_t length) {
  return is_mean && length > 0 ? 1 / static_cast<float>(length) : 1;
}

struct Lookup : LookupArguments {
  static constexpr const char* kName = "Lookup";

  template <class Team>
  void run(const Team& team, int64_t item) const {
    for_each_batch(team, item, [&](const LookupBatch& batch) {
      const Feature& own = batch.feature;
      const auto parts = static_cast<uint32_t>(own.width + kPartColumns - 1) / kPartColumns;
      const auto slots = static_cast<uint32_t>(batch.bags.size()) * parts;
      for (uint32_t slot = team.lane; slot < slots; slot += Team::kSize) {
        const int64_t number = batch.bags.begin + slot / parts;
        const auto column = static_cast<int>(slot % parts) * kPartColumns;
        const Range range = ids_of(team, number);
        PartSums sums{};
        bool has_all = true;
        visit_row_type(own.type, [&]<RowType kType> {
          has_all = pool_part<kType, Team>(own, bag, range, column, sums);
        });
        if (!has_all && column == 0) check_ids(team, own, range);
        const float factor = pooling_factor(own.is_mean, range.size());
        RESTRIDE_UNROLL
        for (int c = 0; c < kPartColumns; ++c) sums[c] *= factor;
        store_part(team, out, (number + batch.row_shift) * out_pitch + own.column + column, sums,
                   own.width - column);
      }
    });
  }
};

/// Copies quantized rows as they are, without pooling. `out_pitch` counts bytes, and a pruned id
/// gives zeros.
struct LookupRaw : LookupArguments {
  static constexpr const char* kName = "LookupRaw";

  template <class Team>
  void run(const Team& team, int64_t item) const {
    for_each_batch(team, item, [&](const LookupBatch& batch) {
      const Feature& own = batch.feature;
      if (own.width == 0) return;
      if (own.type != out.type) {
        return team.report(Rule::kRawRows, own.number, static_cast<int>(own.type),
                           static_cast<int>(out.type));
      }
      const auto start = [&](int64_t i) { return (batch.bags.begin + i) * out_pitch; };
      const Range bytes{start(0), start(batch.bags.size())};
      for_each_run(team, start, batch.bags.size(), bytes, [&](int64_t i, Range run) {
        const int64_t id = bag.ids[batch.bags.begin + i];
        if (is_below(id, own.num_rows)) {
          team.copy_units(out.data + run.begin, own.rows + id * own.pitch + run.begin - start(i),
                          run.size(), 1);
          return;
        }
        if (id != -1) report_id(team, own, batch.bags.begin + i);
        team.fill_units(out.data + run.begin, {}, run.size(), 1);
      });
    });
  }
};

/// Finishes features whose rows are spread over shards: adds the shards' sums in order, and takes a
/// mean over the whole bag. An item is a stretch of one feature's bags.
struct CombineShards {
  static constexpr const char* kName = "CombineShards";
  /// Each `column` is the output's. In a shard's sums, the features lie side by side.
  const Feature* features = nullptr;
  Ints shard_columns;
  Ints lengths;
  /// [shard, bag, column].
  const float* sums = nullptr;
  int64_t num_shards = 0;
  int64_t shard_width = 0;
  Floats out;
  int64_t out_pitch = 0;
  Grid grid;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const int64_t t = item / grid.count;
    const Feature own = features[t];
    const Range bags = grid[item % grid.count];
    const auto parts = static_cast<uint32_t>(own.width + kPartColumns - 1) / kPartColumns;
    const auto slots = static_cast<uint32_t>(bags.size()) * parts;
    for (uint32_t slot = team.lane; slot < slots; slot += Team::kSize) {
      const int64_t bag = bags.begin + slot / parts;
      const auto column = static_cast<int>(slot % parts) * kPartColumns;
      const int count = own.width - column;
      PartSums total{};
      for (int64_t shard = 0; shard < num_shards; ++shard) {
        const float* const part =
            sums + (shard * grid.total + bag) * shard_width + shard_columns[t] + column;
        RESTRIDE_UNROLL
        for (int c = 0; c < kPartColumns; ++c) total[c] += c < count ? part[c] : 0;
      }
      const float factor = pooling_factor(own.is_mean, lengths[t * grid.total + bag]);
      RESTRIDE_UNROLL
      for (int c = 0; c < kPartColumns; ++c) total[c] *= factor;
      store_part(team, out, bag * out_pitch + own.column + column, total, count);
    }
  }
};

}  // namespace restride::tasks
