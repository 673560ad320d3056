#pragma once

// Moves the elements from one catalog to another, within a memory limit. Each tensor goes slab by
// slab. A slab is a row-major stretch of the box around what is wanted, so its part in any output
// shard is one stretch of a file, and every byte is read once whatever the two layouts.

#include "checkpoint/catalog.h"

namespace restride::checkpoint {

/// Fills `files` of the target. Local ones have been created; those in a store have their literals.
void write_files(const Catalog& source, const Catalog& target, std::span<const size_t> files,
                 WorkBudget budget, const ProgressFn& progress);

/// Fills a live target, whose tensors have been prepared for threads.
void fill_tensors(const Catalog& source, const Catalog& target, WorkBudget budget,
                  const ProgressFn& progress);

/// The order in which tensors are moved, and so lie in a file. Wide dtypes come first, so that
/// every tensor is aligned.
std::vector<const std::string*> storage_order(const Catalog& target);

}  // namespace restride::checkpoint
