#include "backends/sycl/module/interpreted_body.h"
#include "backends/sycl/module/interpreted_team.h"
#include "backends/sycl/module/move_entry.h"

namespace restride::xpu {
namespace {

template <bool kHasFp64>
void launch_as(sycl::queue& queue, const MoveLaunch& launch) {
  using Vectors = gpu::InterpretedBody<kHasFp64, false, gpu::kInterpretedLanes>;
  using Elements = gpu::InterpretedBody<kHasFp64, false, 1>;
  using Team = gpu::InterpretedTeam<kHasFp64, typename Vectors::Register>;
  if (launch.kernel.has_tiles) {
    launch_bodies<kHasFp64, Team, Vectors, Elements,
                  gpu::InterpretedBody<kHasFp64, true, gpu::kInterpretedLanes>,
                  gpu::InterpretedBody<kHasFp64, true, 1>>(queue, launch);
  } else {
    launch_bodies<kHasFp64, Team, Vectors, Elements>(queue, launch);
  }
}

}  // namespace

void launch_interpreter(sycl::queue& queue, const MoveLaunch& launch) {
  launch.kernel.has_fp64 ? launch_as<true>(queue, launch) : launch_as<false>(queue, launch);
}

}  // namespace restride::xpu
