#pragma once

// Index arithmetic for lowering. A piece of a result is a box of loop indices, and where it lies
// in any node is an affine function of those.

#include <optional>
#include <variant>
#include <vector>

#include "core/box.h"

namespace restride::plan {

/// `base + sum(steps[k] * i[k])` over the loop indices `i`.
struct Affine {
  int64_t base = 0;
  Dims steps;

  /// Adds `factor` times another.
  void add(const Affine& other, int64_t factor);
  Interval range(const Dims& loops) const;
};

/// A function per dimension of a node.
using IndexMap = std::vector<Affine>;

bool depends_on(const IndexMap& map, int loop);

/// `offset + sum(strides[d] * map[d])`.
Affine linearize(const IndexMap& map, const Dims& strides, int64_t offset, int num_loops);

/// A change of the loops that brings an index function nearer to being affine.
struct Split {
  int loop = 0;
  /// If above 0, the loop becomes two, of which the inner has this many rounds.
  int64_t inner_size = 0;
  /// Otherwise it is cut before each of these, which rise.
  std::vector<int64_t> cuts{};
};

/// `index` has values on both sides of each of the `boundaries`, which rise.
Split split_at(const Affine& index, const Dims& loops, std::span<const int64_t> boundaries);

/// The indices in `shape` of the row-major positions `flat`. With a loop of 12, flat = i has none
/// in (3, 4); the split makes loops (3, 4), and then it has.
std::variant<IndexMap, Split> unravel(Affine flat, const Dims& loops, const Dims& shape);

struct Piece {
  Dims loops;
  /// Into the result.
  IndexMap map;
  /// How many of the last loops its reductions are over.
  int reduced = 0;

  static Piece whole(const Dims& shape);
  /// A reduced loop can become two, but cannot be cut.
  std::vector<Piece> split(const Split& how) const;
  /// Reducing over those loops, which rise; without any, over a new one of `terms` rounds.
  Piece reducing(const Dims& chosen, int64_t terms) const;
  Piece without_reduction() const;
};

}  // namespace restride::plan
