#pragma once

#include "io/catalog.h"
#include "io/workers.h"

namespace restride {

/// Fills the target's files, which have their headers and full sizes, from the source's. Each
/// tensor goes slab by slab: a slab is a row-major stretch of the whole tensor, so its part in any
/// shard is one stretch of a file, and every byte is read once whatever the two layouts.
void transfer(const Catalog& source, const Catalog& target, WorkBudget budget,
              const ProgressFn& progress);

}  // namespace restride
