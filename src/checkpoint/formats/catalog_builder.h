#pragma once

// Makes a catalog of what a format says.

#include "checkpoint/formats/registry.h"

namespace restride::checkpoint {

/// Checks that the pieces lie within their tensors and cover them. Any fault is one line that names
/// a file.
Catalog read_catalog(const FoundWeights& found);

}  // namespace restride::checkpoint
