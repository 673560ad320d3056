#pragma once

// Turns a graph into moves. Each result is cut into pieces until none straddles a border of a pad
// or a cat, or a row of a reshape; a piece is then one move whose sources are strided boxes of the
// inputs. Where that would take too many pieces, a node is computed in an earlier pass.
// A reduction is part of the move that uses it, if that goes over the same rows.

#include <span>
#include <string>
#include <vector>

#include "plan/fusion/graph.h"
#include "plan/move/move.h"

namespace restride::plan {

struct LoweringTarget {
  NodePtr node;
  /// It has the node's shape.
  BufferView dst;
  DType dtype = DType::kFloat32;
  /// It shares no memory with an input, so it need not wait for the last pass.
  bool is_new = false;
};

/// A row-major buffer that one pass writes for later ones.
struct Temporary {
  Dims shape;
  DType dtype = DType::kFloat32;
  std::string reason;
};

struct Lowered {
  /// Each move is in the first pass that has its sources. Moves are not yet canonical.
  std::vector<std::vector<Move>> passes;
  std::vector<Temporary> temporaries;
};

/// Temporaries are numbered from `first_temporary`.
Lowered lower(std::span<const LoweringTarget> targets, int first_temporary);

}  // namespace restride::plan
