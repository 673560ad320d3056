#pragma once

// Megatron's `torch_dist` checkpoints, which are DCP's with the layers and the experts stacked.

#include "checkpoint/catalog.h"
#include "checkpoint/models/config.h"
#include "checkpoint/report.h"

namespace restride::checkpoint {

/// If the catalog is Megatron's, and the config is of a model that we know there, it gets
/// transformers' names and shapes. Gives whether it did.
bool edit_from_megatron(Catalog& catalog, const ModelConfig& config, Notes& notes);

}  // namespace restride::checkpoint
