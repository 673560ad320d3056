#pragma once

// Moves the elements from one catalog's files to another's, within a memory limit.

#include "checkpoint/catalog.h"
#include "checkpoint/workers.h"
#include "restride/runtime/tensor.h"

namespace restride::checkpoint {

/// Fills the target's files, which have their headers and full sizes, from the source's. Each
/// tensor goes slab by slab: a slab is a row-major stretch of the whole tensor, so its part in any
/// shard is one stretch of a file, and every byte is read once whatever the two layouts.
void transfer(const Catalog& source, const Catalog& target, WorkBudget budget,
              const ProgressFn& progress);

/// Visits `step` indices of a tensor's first dimension at a time. The view lasts for that call.
void read_rows(const Catalog& catalog, const CatalogTensor& tensor, int64_t step,
               FunctionRef<void(int64_t first, const Tensor& rows)> visit);

}  // namespace restride::checkpoint
