#pragma once

// Writes bodies as C++, for platforms that compile at run time.

#include <span>
#include <string>

#include "backends/gpu/formulas/body.h"

namespace restride::gpu {

/// C++ that defines `Generated`, the Kernel of these bodies, and `kResidentBlocks`, the blocks that
/// a multiprocessor should have room for.
std::string kernel_source(std::span<const Body> bodies);

}  // namespace restride::gpu
