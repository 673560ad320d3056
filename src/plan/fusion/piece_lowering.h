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

/// What lowering has decided to do instead of following a node.
struct Substitutes {
  std::unordered_map<const Node*, Materialized> materialized;
  /// Long reductions, as reductions of partial results.
  std::unordered_map<const Node*, NodePtr> shortened;
};

/// Why a piece is not yet one move.
struct Obstacle {
  enum class Kind : uint8_t {
    kBorder,     // the piece needs `split` for the sake of `node`
    kReduction,  // it has to reduce over `loops`, or a new one, for `node`
    kRepeats,    // `node` is recomputed at too many positions
    kOwnPass,    // `node` has to be materialized for `reason`; if null, the piece's reduction has
  };

  Kind kind = Kind::kBorder;
  const Node* node = nullptr;
  Split split{};
  Dims loops{};
  std::string_view reason{};
};

/// The elements that a reduction combines for each result.
int64_t terms_of(const Node& reduction);

/// Follows a piece of `root` down to the inputs, and gives the move that writes it to `dst`.
std::variant<Move, Obstacle> lower_piece(const Node& root, const Piece& piece,
                                         const Materialized& dst, const Substitutes& substitutes);

}  // namespace restride::plan
