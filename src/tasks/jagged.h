#pragma once

// Between jagged values and a dense tensor [B, L1, ..., Lk, D]. A *line* is the Lk rows of one
// index in the dimensions before those.

#include "tasks/team.h"

namespace restride::tasks {

inline constexpr int kMostJaggedLevels = 5;

struct JaggedLevel {
  /// Node i of this level has the next level's nodes, or the rows, from boundary i to i + 1.
  Boundaries children{};
  int64_t max_length = 0;
};

struct JaggedShape {
  std::array<JaggedLevel, kMostJaggedLevels> levels{};
  int num_levels = 0;
  int64_t num_rows = 0;
  int64_t row_units = 0;
  int64_t unit_bytes = 0;

  const JaggedLevel& last() const { return levels[num_levels - 1]; }
  int64_t line_units() const { return last().max_length * row_units; }
  int64_t first_unit(int64_t node) const {
    return clamped(last().children[node], 0, num_rows) * row_units;
  }

  /// The last level's node for a line, or -1 if the line is padding.
  int64_t node_of(int64_t line) const {
    int64_t lines = 1;
    for (int d = 0; d + 1 < num_levels; ++d) lines *= levels[d].max_length;
    int64_t node = num_levels == 1 ? line : line / lines;
    for (int d = 0; d + 1 < num_levels; ++d) {
      line %= lines;
      lines /= levels[d].max_length;
      const int64_t child = wrapping_add(levels[d].children[node], line / lines);
      if (child >= levels[d].children[node + 1]) return -1;
      if (!is_below(child, levels[d + 1].children.count - 1)) return -1;
      node = child;
    }
    return node;
  }

  /// The inverse, or -1 if the dense tensor has no room for the node.
  int64_t line_of(int64_t node) const {
    int64_t line = 0;
    int64_t lines = 1;
    for (int d = num_levels - 2; d >= 0; --d) {
      const Boundaries& children = levels[d].children;
      const int64_t parent =
          find_segment([&](int64_t i) { return children[i]; }, -1, children.count - 1, node);
      if (!is_below(parent, children.count - 1)) return -1;
      const int64_t index = wrapping_sub(node, children[parent]);
      if (!is_below(index, levels[d].max_length)) return -1;
      line += index * lines;
      lines *= levels[d].max_length;
      node = parent;
    }
    return line + node * lines;
  }
};

/// Writes `run` of `out`: its first `present` units from `in + at`, and the rest with `padding`.
template <class Team>
void copy_and_pad(const Team& team, uint8_t* out, Range run, const uint8_t* in, int64_t at,
                  int64_t present, const Words<16>& padding, int64_t unit_bytes) {
  const int64_t copied = clamped(present, 0, run.size());
  if (copied > 0) {
    team.copy_units(out + run.begin * unit_bytes, in + at * unit_bytes, copied, unit_bytes);
  }
  if (copied < run.size()) {
    team.fill_units(out + (run.begin + copied) * unit_bytes, padding, run.size() - copied,
                    unit_bytes);
  }
}

struct PadJagged {
  static constexpr const char* kName = "PadJagged";
  Words<16> padding{};
  JaggedShape shape;
  const uint8_t* values = nullptr;
  uint8_t* dense = nullptr;
  Grid grid;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const Range range = grid[item];
    const int64_t size = shape.line_units();
    const int64_t first = range.begin / size;
    const auto start = [&](int64_t i) { return (first + i) * size; };
    const int64_t count = (range.end - 1) / size - first + 1;
    for_each_run(team, start, count, range, [&](int64_t i, Range run) {
      const int64_t node = shape.node_of(first + i);
      const int64_t at = node < 0 ? 0 : shape.first_unit(node) + run.begin - start(i);
      const int64_t present = node < 0 ? 0 : shape.first_unit(node + 1) - at;
      copy_and_pad(team, dense, run, values, at, present, padding, shape.unit_bytes);
    });
  }
};

/// Rows that the dense tensor lacks become zeros.
struct UnpadJagged {
  static constexpr const char* kName = "UnpadJagged";
  JaggedShape shape;
  const uint8_t* dense = nullptr;
  uint8_t* values = nullptr;
  Grid grid;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const int64_t count = shape.last().children.count;
    const auto start = [&](int64_t node) { return shape.first_unit(node); };
    for_each_run(team, start, count, grid[item], [&](int64_t node, Range run) {
      const int64_t line = is_below(node, count - 1) ? shape.line_of(node) : -1;
      const int64_t within = line < 0 ? -1 : run.begin - start(node);
      const int64_t present = within < 0 ? 0 : shape.line_units() - within;
      copy_and_pad(team, values, run, dense, line * shape.line_units() + within, present, {},
                   shape.unit_bytes);
    });
  }
};

}  // namespace restride::tasks
