#pragma once

// Writes the body of a ReductionJob as C++.

#include <string>

#include "backends/gpu/formulas/body.h"

namespace restride::gpu {

/// Defines the struct `Body` + `number`.
std::string team_source(const Body& body, const TeamWork& team, size_t number);

}  // namespace restride::gpu
