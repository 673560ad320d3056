#pragma once

// The routes that a collective over one process's devices can take.

#include <cstdint>
#include <string_view>

#include "restride/core/export.h"

namespace restride {

/// The links that a collective uses. A ring or a line joins the devices in the order given. A hop
/// between devices without peer access goes through pinned host memory.
enum class Topology : uint8_t {
  kAuto,  // the first of direct, ring and line whose every hop has peer access; else direct
  kDirect,
  kRing,
  kLine,
};

RESTRIDE_API Topology parse_topology(std::string_view name);

}  // namespace restride
