#pragma once

// Sorts the ids of bags into buckets, stably. An item is a stretch of bags, whose ids stay together
// in each bucket, so it needs only one cursor for each.

#include "tasks/team.h"

namespace restride::tasks {

/// Bags, and each item's counters.
struct BucketedBags {
  const int64_t* offsets = nullptr;
  int64_t num_ids = 0;
  int32_t num_buckets = 0;
  Grid grid;
  int64_t* counters = nullptr;
  int64_t counters_pitch = 0;

  int64_t* counters_of(int64_t item) const { return counters + item * counters_pitch; }
  Range ids_of(int64_t bag) const {
    return {clamped(offsets[bag], 0, num_ids), clamped(offsets[bag + 1], 0, num_ids)};
  }
};

/// Calls `visit(i, ticket)` for each id whose `bucket_of(i)` is not negative.
template <class Team, class BucketOf, class Visit>
void deal(const Team& team, Range ids, int64_t* counters, const BucketOf& bucket_of,
          const Visit& visit) {
  for (int64_t first = ids.begin; first < ids.end; first += Team::kSize) {
    const int64_t i = first + team.lane;
    const int32_t bucket = i < ids.end ? bucket_of(i) : -1;
    const auto busy = static_cast<int>(smaller<int64_t>(ids.end - first, Team::kSize));
    const int64_t ticket = team.take_ticket(counters, bucket, busy);
    if (bucket >= 0) visit(i, bucket, ticket);
  }
}

/// One feature's rule. As in FBGEMM, its arithmetic is unsigned and wraps at the width of `Id`.
template <class Id>
class BucketRule {
 public:
  struct Route {
    /// Negative if there is none.
    int32_t bucket;
    Id id;
  };

  BucketRule(Id block_size, Id num_blocks, Id num_buckets, const Id* bounds)
      : num_blocks_(num_blocks),
        num_buckets_(num_buckets),
        blocks_each_(larger<Id>(num_blocks / num_buckets, 1)),
        size_each_(block_size * blocks_each_),
        size_(size_each_ == 0 ? 0 : block_size * num_blocks),
        bounds_(bounds),
        spreads_(block_size == 0) {
    if (bounds != nullptr || size_ == 0 || size_ > (Id{1} << 31) || size_each_ > size_) return;
    while ((uint64_t{1} << shift_) < uint64_t{size_each_} << 31) ++shift_;
    magic_ = ((uint64_t{1} << shift_) - 1) / size_each_ + 1;
    quick_size_ = size_;
  }

  [[gnu::always_inline]] Route route(Id x) const {
    if (x < quick_size_) {
      const auto bucket = static_cast<Id>(x * magic_ >> shift_);
      return {static_cast<int32_t>(bucket), x - bucket * size_each_};
    }
    if (bounds_ == nullptr || spreads_ || x < bounds_[0] || x >= bounds_[num_buckets_])
      return route_slowly(x);
    const Id bucket = search(x, num_buckets_);
    return {static_cast<int32_t>(bucket), x - bounds_[bucket]};
  }

 private:
  /// The last of `count` bounds that is not above `key`, which the first is not. It has no branch
  /// that depends on the key.
  Id search(Id key, Id count) const {
    Id found = 0;
    for (; count > 1; count -= count / 2) {
      const Id middle = found + count / 2;
      found = bounds_[middle] <= key ? middle : found;
    }
    return found;
  }

  Route route_slowly(Id x) const {
    if (bounds_ == nullptr) {
      return x < size_ ? checked(x / size_each_, x % size_each_)
                       : checked(x % num_blocks_ / blocks_each_, x / num_blocks_);
    }
    const Id key = spreads_ ? x % num_blocks_ * bounds_[num_buckets_] / num_blocks_ : x;
    if (key < bounds_[0]) return {-1, x};
    const Id bucket = key < bounds_[num_buckets_] ? search(key, num_buckets_) : key % num_buckets_;
    return checked(bucket, x / (spreads_ ? num_blocks_ : num_buckets_));
  }

  Route checked(Id bucket, Id id) const {
    return {bucket < num_buckets_ ? static_cast<int32_t>(bucket) : -1, id};
  }

  Id num_blocks_;
  Id num_buckets_;
  Id blocks_each_;
  Id size_each_;
  Id size_;
  const Id* bounds_;
  bool spreads_;
  /// Ids below this are divided by a multiplication.
  Id quick_size_ = 0;
  uint64_t magic_ = 0;
  int shift_ = 31;
};

/// The first pass counts. The second, once `starts` has been scanned from `totals`, moves.
struct Bucketize {
  static constexpr const char* kName = "Bucketize";
  BucketedBags bags;
  /// Of the features, among the bags.
  Boundaries features;
  Ints ids;
  Ints block_sizes;
  Ints num_blocks{};
  /// One more than the buckets for each feature, with the ids' width.
  const void* bounds = nullptr;

  Ints new_lengths{};
  /// These two are bucket-major, with an entry per item.
  int64_t* totals = nullptr;
  const int64_t* starts = nullptr;

  bool keeps_ids = false;
  const uint8_t* keeps_ids_by_feature = nullptr;
  const uint8_t* weights = nullptr;
  int64_t weight_bytes = 0;
  uint8_t* new_weights = nullptr;
  Ints new_ids{};
  Ints places_in_bag{};
  Ints positions{};
  Ints buckets{};

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const Range own = bags.grid[item];
    int64_t* const counters = bags.counters_of(item);
    for (int64_t b = team.lane; b < bags.num_buckets; b += Team::kSize) {
      counters[b] = starts == nullptr ? 0 : starts[b * bags.grid.count + item];
    }
    team.sync();
    const auto start = [&](int64_t feature) { return features[feature]; };
    for_each_segment(start, features.count - 1, own, [&](int64_t feature, Range part) {
      if (feature < 0) return;
      if (ids.is_wide) {
        run_feature<uint64_t>(team, feature, part, counters);
      } else {
        run_feature<uint32_t>(team, feature, part, counters);
      }
    });
    for (int64_t b = team.lane; starts == nullptr && b < bags.num_buckets; b += Team::kSize) {
      int64_t total = 0;
      for (int64_t bag = own.begin; bag < own.end; ++bag) {
        total += new_lengths[b * bags.grid.total + bag];
      }
      totals[b * bags.grid.count + item] = total;
    }
  }

  template <class Id, class Team>
  void run_feature(const Team& team, int64_t feature, Range part, int64_t* counters) const {
    int64_t blocks = num_blocks.exists() ? num_blocks[feature] : bags.num_buckets;
    if (blocks <= 0 || (bounds == nullptr && blocks % bags.num_buckets != 0)) {
      team.report(Rule::kNumBlocks, feature, blocks, bags.num_buckets);
      blocks = bags.num_buckets;
    }
    if (block_sizes[feature] < 0) team.report(Rule::kBlockSize, feature, block_sizes[feature], 0);
    const BucketRule<Id> rule(
        static_cast<Id>(block_sizes[feature]), static_cast<Id>(blocks), bags.num_buckets,
        bounds == nullptr ? nullptr
                          : static_cast<const Id*>(bounds) + feature * (bags.num_buckets + 1));
    if (starts == nullptr) {
      count(team, rule, part, counters);
    } else {
      const bool keeps =
          keeps_ids_by_feature != nullptr ? keeps_ids_by_feature[feature] != 0 : keeps_ids;
      move(team, rule, part, counters, keeps);
    }
  }

  template <class Id, class Team>
  void count(const Team& team, const BucketRule<Id>& rule, Range part, int64_t* counters) const {
    const auto* const in = static_cast<const Id*>(ids.data);
    const auto bucket_of = [&](int64_t i) {
      const int32_t bucket = rule.route(in[i]).bucket;
      if (bucket < 0) team.report(Rule::kBelowBounds, i, ids[i], bags.num_buckets);
      return bucket;
    };
    const Ints lengths = new_lengths;
    const int64_t num_buckets = bags.num_buckets;
    const int64_t num_bags = bags.grid.total;
    for (int64_t bag = part.begin; bag < part.end; ++bag) {
      deal(team, bags.ids_of(bag), counters, bucket_of, [](int64_t, int32_t, int64_t) {});
      for (int64_t b = team.lane; b < num_buckets; b += Team::kSize) {
        lengths.set(b * num_bags + bag, counters[b]);
        counters[b] = 0;
      }
      team.sync();
    }
  }

  template <class Id, class Team>
  void move(const Team& team, const BucketRule<Id>& rule, Range part, int64_t* cursors,
            bool keeps) const {
    const auto* const in = static_cast<const Id*>(ids.data);
    auto* const out = static_cast<Id*>(new_ids.data);
    const auto set = [](Ints array, int64_t i, int64_t value) {
      if (array.exists()) static_cast<Id*>(array.data)[i] = static_cast<Id>(value);
    };
    const int64_t num_ids = bags.num_ids;
    const bool has_extras =
        weights != nullptr || places_in_bag.exists() || positions.exists() || buckets.exists();
    Id new_id = 0;
    const auto bucket_of = [&](int64_t i) {
      const typename BucketRule<Id>::Route route = rule.route(in[i]);
      new_id = keeps ? in[i] : route.id;
      return route.bucket;
    };
    for (int64_t bag = part.begin; bag < part.end; ++bag) {
      const Range own = bags.ids_of(bag);
      deal(team, own, cursors, bucket_of, [&](int64_t i, int32_t bucket, int64_t position) {
        if (!is_below(position, num_ids)) return;
        out[position] = new_id;
        if (!has_extras) return;
        set(places_in_bag, position, i - own.begin);
        set(positions, i, position);
        set(buckets, i, bucket);
        if (weights == nullptr) return;
        move_unit(new_weights + position * weight_bytes, weights + i * weight_bytes, weight_bytes);
      });
    }
  }
};

/// Works out the positions again from the buckets.
struct ReplayBuckets {
  static constexpr const char* kName = "ReplayBuckets";
  BucketedBags bags;
  /// The complete sums of the bucketized lengths.
  const int64_t* starts = nullptr;
  Ints buckets;
  Ints positions;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const Range own = bags.grid[item];
    int64_t* const cursors = bags.counters_of(item);
    for (int64_t b = team.lane; b < bags.num_buckets; b += Team::kSize) {
      cursors[b] = starts[b * bags.grid.total + own.begin];
    }
    team.sync();
    const Ints in = buckets;
    const Ints out = positions;
    const int64_t num_buckets = bags.num_buckets;
    const auto bucket_of = [&](int64_t i) -> int32_t {
      if (is_below(in[i], num_buckets)) return static_cast<int32_t>(in[i]);
      team.report(Rule::kBucket, i, in[i], num_buckets);
      return -1;
    };
    deal(team, {bags.ids_of(own.begin).begin, bags.ids_of(own.end - 1).end}, cursors, bucket_of,
         [&](int64_t i, int32_t, int64_t position) { out.set(i, position); });
    for (int64_t b = team.lane; b < num_buckets; b += Team::kSize) {
      if (cursors[b] != starts[b * bags.grid.total + own.end]) {
        team.report(Rule::kBucketizedLengths, own.end, b, 0);
      }
    }
  }
};

}  // namespace restride::tasks
