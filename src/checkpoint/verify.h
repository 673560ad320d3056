#pragma once

// Checks an output against its source, by code that shares nothing with the transfer's planning.

#include "checkpoint/catalog.h"
#include "checkpoint/workers.h"

namespace restride::checkpoint {

/// Compares every stored element of `output`, replicas too, with `source`, and describes the first
/// difference. A tensor that `output` has in another floating dtype is compared after that cast. It
/// uses no plan, move or kernel, so that it shares no fault with transfer().
std::optional<std::string> find_difference(const Catalog& source, const Catalog& output,
                                           WorkBudget budget, const ProgressFn& progress);

/// Refuses shards that hold the same element and disagree on it. It reads only the tensors that
/// have such shards, or of those only `tensor`.
void check_replicas(const Catalog& catalog, WorkBudget budget, const ProgressFn& progress,
                    const CatalogTensor* tensor = nullptr);

}  // namespace restride::checkpoint
