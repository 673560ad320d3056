#pragma once

#include "backends/gpu/body.h"
#include "backends/gpu/steps.h"

namespace restride::gpu {

/// What an interpreter does in place of `body`. The first is no step: it has the outputs' size.
/// Throws DeviceError if the registers are too few.
std::vector<Step> write_steps(const Assignment& assignment, const Body& body);

}  // namespace restride::gpu
