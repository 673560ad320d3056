#pragma once

// Checks an output against its source, by code that shares nothing with the transfer's planning.

#include "checkpoint/catalog.h"
#include "checkpoint/transfer/workers.h"

namespace restride::checkpoint {

/// Compares every stored element of `output`, replicas too, with `source`, and describes the first
/// difference. A tensor that `output` has in another floating dtype is compared after that cast. It
/// uses no plan, move or kernel, so that it shares no fault with the transfer.
std::optional<std::string> find_difference(const Catalog& source, const Catalog& output,
                                           WorkBudget budget, const ProgressFn& progress,
                                           Share share = {});

/// Refuses shards that hold the same element and disagree on it. It reads only the tensors that
/// have such shards.
void check_replicas(const Catalog& catalog, WorkBudget budget, const ProgressFn& progress,
                    Share share = {});
/// The same, for the rows that the shards of `wanted` have. It trusts our own shards of one run.
void check_replicas(const Catalog& catalog, const Catalog& wanted, WorkBudget budget,
                    const ProgressFn& progress);

}  // namespace restride::checkpoint
