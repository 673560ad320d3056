#pragma once

// Pipelines transfers between pageable memory and a device.

#include <span>
#include <vector>

#include "plan/move/plan.h"

namespace restride::plan {

/// Cuts a plan into plans that each move about `chunk_bytes` to or from pageable memory, in long
/// runs of it. One can then be packed by the host while another crosses the bus.
std::vector<Plan> split_into_chunks(const Plan& plan, std::span<const Place> places,
                                    int64_t chunk_bytes);

}  // namespace restride::plan
