#pragma once

// Groups moves that touch the same cache lines, such as a pad's interior and its borders.

#include <cstdint>
#include <vector>

#include "plan/move/plan.h"

namespace restride::plan {

/// Moves that are cheaper to run together, tile by tile, than one after another.
struct Sweep {
  /// One move's share of the innermost dimension.
  struct Part {
    int64_t begin;
    int64_t extent;
    std::vector<Operand> sources;
    Expr expr;
  };

  Dims shape;
  /// All get the same values, and have one dtype and one set of strides. Several arise when moves
  /// read the same sources, or one move repeats them; they are then read once.
  std::vector<Operand> targets;
  /// Several arise when narrow copies, fills and formulas lie side by side, so that whole rows are
  /// written at once.
  std::vector<Part> parts;

  bool has_formula() const;
};

struct SweepLimits {
  /// Neighbours join only if one of them has rows shorter than this.
  int64_t narrow_bytes = 0;
  /// Rows this long stay alone: the two cache lines at their ends cost less than a detour.
  int64_t wide_bytes = 0;
  int64_t max_row_bytes = 0;
  /// A move that repeats its sources becomes several targets, up to this many.
  int64_t most_targets = 16;
};

/// The moves are of one plan, and have no reductions.
std::vector<Sweep> group_into_sweeps(std::span<const Move> moves, SweepLimits limits);

}  // namespace restride::plan
