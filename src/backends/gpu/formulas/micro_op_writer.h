#pragma once

// Writes bodies as micro-ops, for platforms that interpret them.

#include "backends/gpu/formulas/body.h"
#include "backends/gpu/formulas/micro_ops.h"

namespace restride::gpu {

/// What an interpreter does in place of `body`. The first is no micro-op: it has the outputs' size.
/// Throws DeviceError if the registers are too few.
std::vector<MicroOp> write_micro_ops(const Assignment& assignment, const Body& body);

}  // namespace restride::gpu
