#pragma once

// The kernels that look rows up in embedding tables, and pool them.

#include "tasks/lookup_arguments.h"

namespace restride::tasks {

/// Shares `count` rows of `width` columns out, and calls `visit(row, column)` for each `kColumns`.
template <int kColumns, class Team, class Visit>
void for_each_part(const Team& team, int64_t count, int width, const Visit& visit) {
  const auto parts = static_cast<uint32_t>(width + kColumns - 1) / kColumns;
  const auto slots = static_cast<uint32_t>(count) * parts;
  RESTRIDE_NO_UNROLL
  for (uint32_t slot = team.lane; slot < slots; slot += Team::kSize) {
    visit(slot / parts, static_cast<int>(slot % parts) * kColumns);
  }
}

/// With pooling. Each kind of table has its own loop over the bags: a shared one would keep what
/// all kinds have worked out before it, and a GPU has no registers for that.
template <bool kHasWeights>
struct PooledLookup : LookupArguments {
  static constexpr const char* kName = kHasWeights ? "LookupWeightedBags" : "LookupBags";

  /// The choices that cost a GPU registers, unless it compiles a kernel for them.
  uint32_t form() const {
    return (bag.ids.is_wide ? 1 : 0) | (offsets.is_wide ? 2 : 0) | (tables.is_mean ? 4 : 0) |
           (features == nullptr ? 8 : 0) | static_cast<uint32_t>(out.type) << 4;
  }
  void assume(uint32_t known_form) {
    bag.ids.is_wide = (known_form & 1) != 0;
    offsets.is_wide = (known_form & 2) != 0;
    tables.is_mean = (known_form & 4) != 0;
    if ((known_form & 8) != 0) features = nullptr;
    out.type = static_cast<RowType>(known_form >> 4);
  }

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const LookupBatch batch = pooled_batch(team, item);
    bool is_regular = false;
    if (has_parts(batch.feature)) {
      visit_row_type(batch.feature.type,
                     [&]<RowType kType> { is_regular = pool<kType>(team, batch); });
    } else {
      run_plainly(team, batch);
    }
    // The shuffle makes the compiler find the batch anew, rather than keep it in registers.
    if (team.any(!is_regular)) check(team, pooled_batch(team, team.from_lane(item, 0)));
  }

  template <class Team>
  void check(const Team& team, const LookupBatch& batch) const {
    if (batch.feature.width == 0) return;
    RESTRIDE_NO_UNROLL
    for (int64_t number = batch.bags.begin; number < batch.bags.end; ++number) {
      check_ids(team, batch.feature, ids_of(team, number));
    }
  }

  /// Says whether the offsets were good and the table had every id.
  template <RowType kType, class Team>
  bool pool(const Team& team, const LookupBatch& batch) const {
    using Part = PooledPart<kType>;
    const Feature& own = batch.feature;
    const Ints bounds{offsets.address(batch.bags.begin), offsets.is_wide};
    const Floats target{out.address(place_of(batch, batch.bags.begin)), out.type};
    bool is_regular = true;
    for_each_part<Part::kColumns>(team, batch.bags.size(), own.width, [&](uint32_t i, int column) {
      Range range{bounds[i], bounds[i + int64_t{1}]};
      if (!is_bag(range)) {
        is_regular = false;
        range = {};
      }
      const float factor = pooling_factor(own.is_mean, range.size());
      typename Part::Sums sums{};
      is_regular &= pool_part<Part, kHasWeights, Team>({own, bag.ids, column}, bag, range, sums);
      RESTRIDE_UNROLL
      for (int c = 0; c < Part::kColumns; ++c) sums[c] *= factor;
      store_part(team, target, i * out_pitch + column, sums, own.width - column);
    });
    return is_regular;
  }
};

using LookupBags = PooledLookup<false>;
using LookupWeightedBags = PooledLookup<true>;

/// Without pooling. A thread takes the same part of a round of ids.
struct LookupRows : LookupArguments {
  static constexpr const char* kName = "LookupRows";

  template <class Team>
  void run(const Team& team, int64_t item) const {
    for_each_unpooled_batch(team, item, [&](const LookupBatch& batch) {
      check_ids(team, batch.feature, batch.bags);
      if (!has_parts(batch.feature)) return run_plainly(team, batch);
      visit_row_type(batch.feature.type, [&]<RowType kType> { expand<kType>(team, batch); });
    });
  }

  template <RowType kType, class Team>
  void expand(const Team& team, const LookupBatch& batch) const {
    using Part = UnpooledPart<kType>;
    constexpr int kRows = Rounds<Part>::kRows;
    const Feature& own = batch.feature;
    const auto rounds = static_cast<uint32_t>(batch.bags.size() + kRows - 1) / kRows;
    for_each_part<Part::kColumns>(team, rounds, own.width, [&](uint32_t round, int column) {
      const Range range{batch.bags.begin + round * kRows, batch.bags.end};
      Rounds<Part>(own, bag.ids, column)
          .run_any(range, [&](int64_t i, const Part& part, bool /*is_there*/) {
            typename Part::Sums sums{};
            part.template add_to<Team>(sums, 1, bag.float8);
            store_part(team, out, place_of(batch, i) + column, sums, own.width - column);
          });
    });
  }
};

/// Copies quantized rows as they are, without pooling. `out_pitch` counts bytes, and a pruned id
/// gives zeros.
struct LookupRaw : LookupArguments {
  static constexpr const char* kName = "LookupRaw";

  template <class Team>
  void run(const Team& team, int64_t item) const {
    for_each_unpooled_batch(team, item, [&](const LookupBatch& batch) {
      const Feature& own = batch.feature;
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
    for_each_part<kOctetColumns>(team, bags.size(), own.width, [&](uint32_t i, int column) {
      const int64_t bag = bags.begin + i;
      const int count = own.width - column;
      std::array<float, kOctetColumns> total{};
      for (int64_t shard = 0; shard < num_shards; ++shard) {
        const float* const part =
            sums + (shard * grid.total + bag) * shard_width + shard_columns[t] + column;
        RESTRIDE_UNROLL
        for (int c = 0; c < kOctetColumns; ++c) total[c] += c < count ? part[c] : 0;
      }
      const float factor = pooling_factor(own.is_mean, lengths[t * grid.total + bag]);
      RESTRIDE_UNROLL
      for (int c = 0; c < kOctetColumns; ++c) total[c] *= factor;
      store_part(team, out, bag * out_pitch + own.column + column, total, count);
    });
  }
};

}  // namespace restride::tasks
