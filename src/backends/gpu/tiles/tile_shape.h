#pragma once

// Chooses the extents of a tile, so that both sides have long runs.

#include <span>
#include <vector>

#include "backends/gpu/assignment.h"

namespace restride::gpu {

/// So few tiles along the source's runs can all run before the destination's next, which lets them
/// share the source's lines at no cost to its own order.
inline constexpr int64_t kFewTiles = 12;

/// A box of the destination that goes through shared memory. Its parts lie side by side along the
/// last dimension.
struct TiledBox {
  Dims shape;
  plan::Operand destination;
  std::vector<Assignment> parts;

  /// The part with the longest rows.
  const Assignment& widest() const;
};

/// The input that an assignment's vectors should follow, or its output if it has none.
const plan::Operand& leading_operand(const Assignment& assignment);

/// Whether offsets inside a tile fit in 32 bits.
bool has_small_offsets(const TiledBox& box, const Dims& extents);

/// A store of part of a vector costs as much as several whole ones. So where the destination's runs
/// are cut inside vectors, neighbouring tiles overlap until each vector is whole in one of them.
struct TileOverlap {
  int dim = 0;
  int64_t steps = 0;
};

TileOverlap overlap_of(const TiledBox& box, const Dims& extents, Residues residues);

/// A tile with long runs on both sides, which cuts the box evenly. Several parts are never cut.
Dims choose_tile(const TiledBox& box, Residues residues, int64_t most_bytes);

}  // namespace restride::gpu
