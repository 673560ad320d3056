#pragma once

// Permutations, and copies of segments by them. Items are equal shares of the output.

#include "tasks/team.h"

namespace restride::tasks {

/// Output segment i is input segment picks[i]. Boundaries count rows. What the data leaves
/// undefined is skipped, and other tasks report it.
struct CopySegments {
  static constexpr const char* kName = "CopySegments";
  Ints picks;
  Boundaries from;
  Boundaries to;
  const uint8_t* in = nullptr;
  uint8_t* out = nullptr;
  int64_t in_rows = 0;
  int64_t out_rows = 0;
  int64_t row_units = 0;
  int64_t unit_bytes = 0;
  /// Over the output's units. Further items repeat it, on arrays that follow these.
  Grid grid;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const int64_t repeat = item / grid.count;
    const uint8_t* const source = in + repeat * in_rows * row_units * unit_bytes;
    uint8_t* const target = out + repeat * grid.total * unit_bytes;
    const auto start = [&](int64_t i) { return clamped(to[i], 0, out_rows) * row_units; };
    for_each_run(team, start, to.count, grid[item % grid.count], [&](int64_t i, Range run) {
      if (!is_below(i, to.count - 1) || !is_below(picks[i], from.count - 1)) return;
      const int64_t at = clamped(from[picks[i]], 0, in_rows) * row_units + run.begin - start(i);
      if (at < 0 || at + run.size() > in_rows * row_units) return;
      team.copy_units(target + run.begin * unit_bytes, source + at * unit_bytes, run.size(),
                      unit_bytes);
    });
  }
};

/// Output segment i counts up from the start of input segment picks[i], or without picks from 0.
/// The last segment runs to the output's end.
struct CountSegments {
  static constexpr const char* kName = "CountSegments";
  Ints picks;
  Boundaries from;
  Boundaries to;
  Ints out;
  Grid grid;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const auto start = [&](int64_t i) { return to[i]; };
    for_each_run(team, start, to.count, grid[item], [&](int64_t i, Range run) {
      if (i < 0 || (picks.exists() && !is_below(picks[i], from.count - 1))) return;
      const int64_t shift = wrapping_sub(picks.exists() ? from[picks[i]] : 0, to[i]);
      team.count_up(out, run, wrapping_add(run.begin, shift));
    });
  }
};

/// Each pick names a segment, and with `to` one of the output segment's length.
struct CheckPicks {
  static constexpr const char* kName = "CheckPicks";
  Ints picks;
  Boundaries from;
  Boundaries to;
  Rule rule{};
  Grid grid;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const Range range = grid[item];
    for (int64_t i = range.begin + team.lane; i < range.end; i += Team::kSize) {
      const int64_t pick = picks[i];
      if (!is_below(pick, from.count - 1)) {
        team.report(rule, i, pick, from.count - 1);
      } else if (to.count > 0) {
        const int64_t wanted = wrapping_sub(to[i + 1], to[i]);
        const int64_t present = wrapping_sub(from[pick + 1], from[pick]);
        if (wanted != present) team.report(Rule::kSegmentLength, i, wanted, present);
      }
    }
  }
};

/// The output holds -1. A second pass finds any that is left, which shows a repeated pick.
struct InvertPicks {
  static constexpr const char* kName = "InvertPicks";
  static constexpr int64_t kAhead = 32;
  Ints picks;
  Ints out;
  Grid grid;
  bool is_second_pass = false;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    if (picks.is_wide) {
      run_as<int64_t>(team, grid[item]);
    } else {
      run_as<int32_t>(team, grid[item]);
    }
  }

  template <class Int, class Team>
  void run_as(const Team& team, Range range) const {
    const auto* const from = static_cast<const Int*>(picks.data);
    auto* const to = static_cast<Int*>(out.data);
    const int64_t count = grid.total;
    const int64_t first = range.begin + team.lane;
    if (!is_second_pass) {
      for (int64_t i = first; i < range.end; i += Team::kSize) {
        if constexpr (Team::kSize == 1) team.expect_write(to, from[smaller(i + kAhead, count - 1)]);
        if (is_below(from[i], count)) {
          to[from[i]] = static_cast<Int>(i);
        } else {
          team.report(Rule::kPermute, i, from[i], count);
        }
      }
      return;
    }
    Int signs = 0;
    for (int64_t i = first; i < range.end; i += Team::kSize) signs |= to[i];
    for (int64_t i = first; signs < 0 && i < range.end; i += Team::kSize) {
      if (to[i] < 0) team.report(Rule::kRepeated, i, 0, count);
    }
  }
};

}  // namespace restride::tasks
