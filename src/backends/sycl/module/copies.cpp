#include "backends/sycl/module/move_entry.h"
#include "backends/sycl/module/plain_body.h"

namespace restride::xpu {
namespace {

template <int kSize, size_t... kNumbers>
void launch_forms(sycl::queue& queue, const MoveLaunch& launch,
                  std::index_sequence<kNumbers...> /*numbers*/) {
  launch_bodies</*kHasFp64=*/false, gpu::PlainBody<kSize, kNumbers>...>(queue, launch);
}

template <int kSize>
void launch_if_of_size(sycl::queue& queue, const MoveLaunch& launch) {
  if (launch.kernel.plain_bytes != kSize) return;
  if (launch.kernel.has_tiles) {
    launch_forms<kSize>(queue, launch, std::make_index_sequence<gpu::count_plain_forms(kSize)>());
  } else {
    launch_forms<kSize>(queue, launch, std::make_index_sequence<gpu::kNumRowForms>());
  }
}

}  // namespace

void launch_copies(sycl::queue& queue, const MoveLaunch& launch) {
  launch_if_of_size<1>(queue, launch);
  launch_if_of_size<2>(queue, launch);
  launch_if_of_size<4>(queue, launch);
  launch_if_of_size<8>(queue, launch);
  launch_if_of_size<16>(queue, launch);
}

}  // namespace restride::xpu
