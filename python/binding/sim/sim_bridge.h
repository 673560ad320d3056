#pragma once

// Our side of the interface through which PyTorch's `sim` device reaches the simulator.

#include <memory>

#include "backends/sim/backend.h"
#include "runtime/device/runtime.h"
#include "shim/bridge.h"

namespace restride::python {

/// The running simulation, as the shim in restride.torch sees it.
shim::Bridge& sim_bridge();

/// Throws DeviceError unless a simulation is running in this process. From then on it counts as
/// started, so that a forked child cannot use it.
std::shared_ptr<runtime::Runtime> start_for_torch();

/// Whether that has been called for the present simulation, in this process or a parent.
bool is_started_for_torch();

inline sim::SimBackend& sim_backend(runtime::Runtime& runtime) {
  return static_cast<sim::SimBackend&>(runtime.backend());
}

}  // namespace restride::python
