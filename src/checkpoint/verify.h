#pragma once

#include "checkpoint/catalog.h"
#include "checkpoint/workers.h"

namespace restride {

/// Compares every stored element of `output`, replicas too, with `source`, and throws Error at the
/// first that differs. It uses no plan, move or kernel, so that it shares no fault with transfer().
void verify(const Catalog& source, const Catalog& output, std::optional<DType> cast_to,
            WorkBudget budget, const ProgressFn& progress);

}  // namespace restride
