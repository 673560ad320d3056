#pragma once

// Applies tensor-parallel rules to a whole model. Optimizer state and LoRA factors are cut as their
// weight is. A layer that would be cut only in part is refused.

#include "checkpoint/catalog.h"
#include "checkpoint/mapping/tp_rules.h"

namespace restride::checkpoint {

TpSplits plan_splits(const Catalog& source, const ModelConfig& config, const TpRules& rules,
                     int64_t tp);

/// By the built-in rules. For a model that has none, the error offers those of a family that fits.
TpSplits plan_builtin_splits(const Catalog& source, const ModelConfig& config, int64_t tp);

}  // namespace restride::checkpoint
