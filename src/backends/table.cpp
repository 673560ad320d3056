// The one table of backends.

#include <array>

#include "backends/cpu/options.h"
#include "backends/cuda/backend.h"
#include "backends/sycl/backend.h"

namespace restride {

std::span<const runtime::BackendEntry> runtime::backend_table() {
  static constexpr std::array kTable = {
      runtime::BackendEntry{.type = DeviceType::kCpu, .name = "cpu", .start = cpu::start_backend},
      runtime::BackendEntry{.type = DeviceType::kSim,
                            .name = "sim",
                            .how_to_start = "no simulation is running; start one with simulate()"},
      runtime::BackendEntry{
          .type = DeviceType::kCuda, .name = "cuda", .start = cuda::start_backend},
      runtime::BackendEntry{.type = DeviceType::kXpu, .name = "xpu", .start = xpu::start_backend},
  };
  static_assert(kTable.size() <= runtime::kMaxDeviceTypes);
  return kTable;
}

}  // namespace restride
