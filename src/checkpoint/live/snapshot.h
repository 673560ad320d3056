#pragma once

// Copies live state to the host, so that it may change while it is being saved.

#include "checkpoint/catalog.h"

namespace restride::checkpoint {

/// A live catalog of the state's values in the boxes of `wanted`. The process keeps its memory for
/// the next one.
Catalog take_snapshot(const Catalog& state, const Catalog& wanted);

}  // namespace restride::checkpoint
