#pragma once

// Turns one box of a graph's output into a move.

#include <map>
#include <unordered_map>
#include <variant>

#include "plan/fusion/graph.h"
#include "plan/fusion/index_map.h"
#include "plan/move/move.h"

namespace restride::plan {

/// A node that has been computed into a buffer of its own.
struct Materialized {
  BufferView view;
  DType dtype = DType::kFloat32;
};
using MaterializedNodes = std::unordered_map<const Node*, Materialized>;

/// Why a piece is not yet one move: it must be split for the sake of `node`, or, without a split,
/// `node` is recomputed at too many positions.
struct Obstacle {
  const Node* node = nullptr;
  std::optional<Split> split{};
};

/// Follows a piece of `root` down to the inputs, and gives the move that writes it to `dst`.
std::variant<Move, Obstacle> lower_piece(const Node& root, const Piece& piece,
                                         const Materialized& dst,
                                         const MaterializedNodes& materialized);

}  // namespace restride::plan
