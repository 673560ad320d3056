#pragma once

// The table that `restride inspect` prints.

#include <string>

#include "checkpoint/catalog.h"
#include "restride/checkpoint/reshard.h"

namespace restride::checkpoint {

CheckpointSummary summarize(const Catalog& catalog, std::string component);

}  // namespace restride::checkpoint
