#pragma once

// Turns a plan whose buffers are on several devices into steps that each run on one. A move
// runs on its destination's device and pulls its sources, so that a reduction stays one pass.

#include <span>
#include <vector>

#include "core/function_ref.h"
#include "plan/schedule/schedule.h"
#include "restride/plan/topology.h"

namespace restride::plan {

struct RouteOptions {
  Topology topology = Topology::kDirect;
  /// The distinct devices of a ring or a line, in order. No buffer is elsewhere.
  std::vector<Place> order{};
  int num_links = 1;
  /// The host copies pageable sources to pinned memory first, so that they are free on return.
  bool stages_uploads = false;
  /// Devices write to pinned memory, which the host then copies to pageable destinations.
  bool stages_downloads = false;
  /// By buffer, as far as it goes: only its own device can read it, whatever the wiring.
  std::vector<bool> out_of_reach{};
  /// From this size, devices that want the same reduction each compute a part and exchange them.
  int64_t shared_reduction_bytes = 64 * kKiB;
};

/// `places` has an entry per buffer. `reaches(a, b)` says whether device a can read b's memory.
/// The host's steps come first, or are unpacking that nothing waits for.
Schedule plan_route(const Plan& plan, std::span<const Place> places,
                    FunctionRef<bool(Place, Place)> reaches, const RouteOptions& options);

}  // namespace restride::plan
