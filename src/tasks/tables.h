#pragma once

// How the lookup kernels find a feature's table.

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
  bool has_id(int64_t id) const { return row_of(id) < static_cast<uint64_t>(num_rows); }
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

  /// A table ends where the next one in its buffer starts. One with a fault has no columns.
  template <class Team>
  Feature describe(const Team& team, int64_t t, int64_t count, Float8Format float8) const {
    // No branch lies between these loads, so that a GPU waits for them only once.
    const Home first = home_of(smaller<int64_t>(team.lane, count - 1));
    const Home home = home_of(t);
    const uint8_t type = types[t];
    const Ints bounds = columns.exists() ? columns : starts;
    Range own{bounds[t], bounds[columns.exists() ? t + 1 : t]};
    if (!columns.exists()) own = {0, total_width};

    const Buffer buffer = home.is_managed() ? managed : device;
    int64_t end = first.follows(home) ? smaller(buffer.size_bytes, first.start) : buffer.size_bytes;
    RESTRIDE_NO_UNROLL
    for (int64_t i = team.lane + Team::kSize; i < count; i += Team::kSize) {
      if (const Home other = home_of(i); other.follows(home)) end = smaller(end, other.start);
    }
    end = team.least(end);

    Fault fault;
    if (!is_below(home.placement, 4)) {
      fault = {true, Rule::kPlacement, t, home.placement, 0};
    } else if (type >= kNumRowTypes) {
      fault = {true, Rule::kRowType, t, type, 0};
    } else if (!is_below(home.start, buffer.size_bytes + 1)) {
      fault = {true, Rule::kTableStart, t, home.start, buffer.size_bytes};
    } else if (own.begin < 0 || (t == 0 && own.begin != 0)) {
      fault = {true, Rule::kColumns, t, own.begin, total_width};
    } else if (own.end < own.begin || own.end > total_width ||
               (t + 1 == count && own.end < total_width)) {
      fault = {true, Rule::kColumns, t + 1, own.end, total_width};
    } else if (static_cast<RowType>(type) == RowType::kFloat8 && !float8.is_valid()) {
      fault = {true, Rule::kFloat8Format, t, float8.exponent_bits, float8.exponent_bias};
    }
    if (fault.exists) [[unlikely]] {
      if (team.is_first()) team.report(fault.rule, fault.place, fault.value, fault.limit);
      return {};
    }

    // Widths and alignments are small, and a GPU divides 32 bits far faster.
    const auto alignment = static_cast<uint32_t>(row_alignment);
    const auto bytes = static_cast<uint32_t>(row_bytes(static_cast<RowType>(type), own.size()));
    const uint32_t pitch = (larger(bytes, 1U) + alignment - 1) / alignment * alignment;
    const int64_t num_rows = (end - home.start) / pitch;
    return {buffer.data + home.start,
            pitch,
            0,
            num_rows,
            buffer.size_bytes - home.start,
            own.begin,
            static_cast<int32_t>(own.size()),
            static_cast<RowType>(type),
            is_mean,
            t,
            num_rows};
  }

 private:
  struct Home {
    int64_t placement;
    int64_t start;

    bool is_managed() const { return placement == 1 || placement == 2; }
    bool follows(Home other) const {
      return start > other.start && is_managed() == other.is_managed();
    }
  };

  /// All faults share one report, whose code a GPU would otherwise have to jump over six times.
  struct Fault {
    bool exists = false;
    Rule rule{};
    int64_t place = 0;
    int64_t value = 0;
    int64_t limit = 0;
  };

  Home home_of(int64_t t) const { return {placements[t], starts[t]}; }
};

}  // namespace restride::tasks
