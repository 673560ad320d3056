#pragma once

#include <span>
#include <vector>

#include "plan/plan.h"

namespace restride {

/// Cuts a plan into plans that each move about `leg_bytes` to or from pageable memory, in long runs
/// of it. One can then be packed by the host while another crosses the bus.
std::vector<Plan> split_into_legs(const Plan& plan, std::span<const Place> places,
                                  int64_t leg_bytes);

}  // namespace restride
