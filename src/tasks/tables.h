#pragma once

#include "tasks/rows.h"
#include "tasks/team.h"

namespace restride::tasks {

/// A feature's table, or the part of it that one device has, and its place in the output.
struct Feature {
  const uint8_t* rows = nullptr;
  int64_t pitch = 0;
  /// The id of the first of the rows.
  int64_t first_id = 0;
  int64_t num_rows = 0;
  /// How many bytes from `rows` on may be read.
  int64_t readable_bytes = 0;
  int64_t column = 0;
  int32_t width = 0;
  RowType type = RowType::kFloat32;
  bool is_mean = false;
  /// What errors call it, and the rows that they say it has.
  int64_t number = 0;
  int64_t table_rows = 0;

  /// Not below `num_rows` for an id that is pruned or bad.
  uint64_t row_of(int64_t id) const { return static_cast<uint64_t>(wrapping_sub(id, first_id)); }
};

/// FBGEMM's description of tables: arrays with an entry per feature, in the device's memory.
struct PackedTables {
  struct Buffer {
    const uint8_t* data = nullptr;
    int64_t size_bytes = 0;
  };

  Buffer device{};
  Buffer managed{};
  Ints placements{};
  Ints starts{};
  const uint8_t* types = nullptr;
  /// Without them, every feature has all the output's columns.
  Ints columns{};
  int64_t total_width = 0;
  int64_t row_alignment = 1;
  bool is_mean = false;

  static bool is_managed(int64_t placement) { return placement == 1 || placement == 2; }

  /// A table ends where the next one in its buffer starts. One with a fault has no columns.
  template <class Team>
  Feature describe(const Team& team, int64_t t, int64_t count, Float8Format float8) const {
    const bool in_managed = is_managed(placements[t]);
    const Buffer buffer = in_managed ? managed : device;
    const int64_t start = starts[t];
    const Range own = columns.exists() ? Range{columns[t], columns[t + 1]} : Range{0, total_width};
    const auto type = static_cast<RowType>(types[t]);
    int64_t end = buffer.size_bytes;
    for (int64_t other = team.lane; other < count; other += Team::kSize) {
      const bool follows = starts[other] > start && is_managed(placements[other]) == in_managed;
      end = smaller(end, follows ? starts[other] : end);
    }
    end = team.least(end);

    const auto refuse = [&](Rule rule, int64_t place, int64_t value, int64_t limit) {
      if (team.is_first()) team.report(rule, place, value, limit);
      return Feature{};
    };
    if (!is_below(placements[t], 4)) return refuse(Rule::kPlacement, t, placements[t], 0);
    if (types[t] >= kNumRowTypes) return refuse(Rule::kRowType, t, types[t], 0);
    if (!is_below(start, buffer.size_bytes + 1)) {
      return refuse(Rule::kTableStart, t, start, buffer.size_bytes);
    }
    if (own.begin < 0 || (t == 0 && own.begin != 0)) {
      return refuse(Rule::kColumns, t, own.begin, total_width);
    }
    if (own.end < own.begin || own.end > total_width || (t + 1 == count && own.end < total_width)) {
      return refuse(Rule::kColumns, t + 1, own.end, total_width);
    }
    if (type == RowType::kFloat8 && !float8.is_valid()) {
      return refuse(Rule::kFloat8Format, t, float8.exponent_bits, float8.exponent_bias);
    }
    // Widths and alignments are small, and a GPU divides 32 bits far faster.
    const auto alignment = static_cast<uint32_t>(row_alignment);
    const auto bytes = static_cast<uint32_t>(row_bytes(type, own.size()));
    const uint32_t pitch = (larger(bytes, 1U) + alignment - 1) / alignment * alignment;
    const int64_t num_rows = (end - start) / pitch;
    return {buffer.data + start,
            pitch,
            0,
            num_rows,
            buffer.size_bytes - start,
            own.begin,
            static_cast<int32_t>(own.size()),
            type,
            is_mean,
            t,
            num_rows};
  }
};

}  // namespace restride::tasks
