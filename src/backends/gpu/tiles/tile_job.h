#pragma once

// Plans the moves that permute: each block passes tiles through shared memory.

#include "backends/gpu/table_writer.h"
#include "backends/gpu/tiles/tile_shape.h"

namespace restride::gpu {

/// The destination's rows are consecutive and its elements aligned. Tiles may overlap, so no input
/// may be the destination.
void write_tile_job(const TiledBox& box, Residues residues, int64_t tile_bytes,
                    TableWriter& writer);

}  // namespace restride::gpu
