#pragma once

#include <memory>

#include "backends/sim/backend.h"
#include "runtime/runtime.h"
#include "shim/bridge.h"

namespace restride::python {

/// The running simulation, as the shim in restride.torch sees it.
shim::Bridge& sim_bridge();

/// Throws DeviceError unless a simulation is running in this process. From then on it counts as
/// started, so that a forked child cannot use it.
std::shared_ptr<Runtime> start_for_torch();

/// Whether that has been called for the present simulation, in this process or a parent.
bool is_started_for_torch();

inline sim::SimBackend& sim_backend(Runtime& runtime) {
  return static_cast<sim::SimBackend&>(runtime.backend());
}

}  // namespace restride::python
