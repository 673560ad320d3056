#pragma once

// Sums of lengths, and checks of offsets. A long scan takes two passes over its chunks.

#include "tasks/rows.h"
#include "tasks/team.h"

namespace restride::tasks {

/// What is added up.
struct Terms {
  Ints values{};
  /// Term i is value picks[i], of `count`, if there are picks.
  Ints picks{};
  int64_t count = 0;
  /// Terms are the differences of neighbouring values.
  bool are_differences = false;
  /// Unless this is negative, terms are lengths from 0 to this. Others count as 0.
  int64_t most = -1;
  Rule length_rule = Rule::kLength;
  Rule pick_rule = Rule::kPermute;

  bool are_plain() const { return most < 0; }

  template <class Team>
  int64_t at(const Team& team, int64_t i) const {
    if (are_plain()) return values[i];
    const int64_t place = picks.exists() ? picks[i] : i;
    if (!is_below(place, count)) {
      team.report(pick_rule, i, place, count);
      return 0;
    }
    const int64_t term =
        are_differences ? wrapping_sub(values[place + 1], values[place]) : values[place];
    if (is_below(term, most + 1)) return term;
    team.report(length_rule, place, term, most);
    return 0;
  }
};

/// An item is a chunk of a row.
struct SumChunks {
  static constexpr const char* kName = "SumChunks";
  Terms terms;
  Grid row;
  int64_t* sums = nullptr;

  Range chunk_of(int64_t item) const {
    const int64_t first = item / row.count * row.total;
    const Range own = row[item % row.count];
    return {first + own.begin, first + own.end};
  }

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const Range chunk = chunk_of(item);
    int64_t sum = 0;
    RESTRIDE_UNROLL_BY_4
    for (int64_t i = chunk.begin + team.lane; i < chunk.end; i += Team::kSize) {
      sum = wrapping_add(sum, terms.at(team, i));
    }
    sum = team.sum(sum);
    if (team.is_first()) sums[item] = sum;
  }
};

enum class ScanKind : uint8_t { kExclusive, kInclusive, kComplete };

struct ScanChunks {
  static constexpr const char* kName = "ScanChunks";
  Terms terms{};
  Grid row{};
  /// From SumChunks, if rows have several chunks.
  const int64_t* sums = nullptr;
  ScanKind kind = ScanKind::kComplete;
  Ints out{};
  /// Gets the terms themselves, if it exists.
  Ints copy{};
  /// The sum of a row, unless it is negative.
  int64_t expected = -1;
  Rule sum_rule = Rule::kLengthsSum;

  /// Where a chunk's first term is, where its result goes, and what comes before it.
  struct Start {
    int64_t in;
    int64_t out;
    int64_t carry;
  };

  template <class Team>
  Start begin(const Team& team, int64_t item) const {
    const int64_t number = item / row.count;
    const int64_t chunk = item % row.count;
    const int64_t in = number * row.total + row[chunk].begin;
    int64_t carry = 0;
    for (int64_t i = item - chunk + team.lane; i < item; i += Team::kSize) {
      carry = wrapping_add(carry, sums[i]);
    }
    if (kind != ScanKind::kComplete) return {in, in, team.sum(carry)};
    if (chunk == 0 && team.is_first()) out.set(in + number, 0);
    return {in, in + number + 1, team.sum(carry)};
  }

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const Range chunk = row[item % row.count];
    Start start = begin(team, item);
    for (int64_t done = 0; done < chunk.size(); done += Team::kSize) {
      const int64_t i = done + team.lane;
      const int64_t term = i < chunk.size() ? terms.at(team, start.in + i) : 0;
      const int64_t sum = wrapping_add(start.carry, team.scan(term));
      start.carry = team.from_lane(sum, Team::kSize - 1);
      if (i >= chunk.size()) continue;
      out.set(start.out + i, kind == ScanKind::kExclusive ? wrapping_sub(sum, term) : sum);
      if (copy.exists()) copy.set(start.in + i, term);
    }
    if (expected >= 0 && chunk.end == row.total && start.carry != expected && team.is_first()) {
      team.report(sum_rule, 0, start.carry, expected);
    }
  }
};

/// An item is a row. Its sum is rounded after every term, so one thread takes it.
struct ScanFloats {
  static constexpr const char* kName = "ScanFloats";
  Floats in;
  int64_t length = 0;
  ScanKind kind{};
  Floats out;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    if (!team.is_first()) return;
    const int64_t first = item * (kind == ScanKind::kComplete ? length + 1 : length);
    const int64_t end = first + (kind == ScanKind::kComplete ? length + 1 : length);
    int64_t from = item * length;
    float sum = 0;
    for (int64_t i = first; i < end; ++i) {
      if (i > first || kind == ScanKind::kInclusive) sum += in.get(team, from++);
      out.set(team, i, sum);
      sum = out.get(team, i);
    }
  }
};

/// Segment i is the values from `unit * segments[i]` on. One of each pair of arrays is there.
/// Floats are added as in ScanFloats.
struct SumSegments {
  static constexpr const char* kName = "SumSegments";
  Boundaries segments;
  int64_t unit = 0;
  /// How many whole units the values have.
  int64_t most = 0;
  Grid grid;
  Ints ints{};
  Ints int_sums{};
  Floats floats{};
  Floats float_sums{};

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const Range range = grid[item];
    for (int64_t i = range.begin; i < range.end; ++i) {
      const int64_t begin = unit * clamped(segments[i], 0, most);
      const int64_t end = unit * clamped(segments[i + 1], 0, most);
      if (int_sums.exists()) {
        int64_t sum = 0;
        for (int64_t j = begin + team.lane; j < end; j += Team::kSize) {
          sum = wrapping_add(sum, ints[j]);
        }
        sum = team.sum(sum);
        if (team.is_first()) int_sums.set(i, sum);
      } else if (team.is_first()) {
        float_sums.set(team, i, 0);
        for (int64_t j = begin; j < end; ++j) {
          float_sums.set(team, i, float_sums.get(team, i) + floats.get(team, j));
        }
      }
    }
  }
};

/// Offsets rise, within [0, most].
struct CheckOffsets {
  static constexpr const char* kName = "CheckOffsets";
  Boundaries offsets;
  Grid grid{};
  int64_t most = 0;
  Rule range_rule = Rule::kOffset;
  bool starts_at_zero = false;
  /// Unless it is negative.
  int64_t last = -1;
  Rule last_rule = Rule::kLastOffset;
  /// With these nothing is reported, and each item says whether it found anything.
  int64_t* verdicts = nullptr;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    int64_t found = 0;
    const auto refuse = [&](Rule rule, int64_t i, int64_t limit) {
      found = 1;
      if (verdicts == nullptr) team.report(rule, offsets.omits_zero ? i - 1 : i, offsets[i], limit);
    };
    const Range range = grid[item];
    for (int64_t i = range.begin + team.lane; i < range.end; i += Team::kSize) {
      const int64_t offset = offsets[i];
      if (i + 1 == offsets.count && last >= 0 && offset != last) {
        refuse(last_rule, i, last);
      } else if (!is_below(offset, most + 1)) {
        refuse(range_rule, i, most);
      } else if (i == 0) {
        if (starts_at_zero && offset != 0) refuse(Rule::kFirstOffset, i, 0);
      } else if (offset < offsets[i - 1]) {
        refuse(Rule::kOffsetOrder, i, offsets[i - 1]);
      }
    }
    found = team.most(found);
    if (verdicts != nullptr && team.is_first()) verdicts[item] = found;
  }
};

}  // namespace restride::tasks
