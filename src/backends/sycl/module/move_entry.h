#pragma once

// The SYCL entry point of the move kernels in backends/gpu/kernels.

#include "backends/gpu/kernels/kernel.h"
#include "backends/sycl/module/kernels.h"

namespace restride::xpu {

/// What a kernel captures to find its block's work.
class BlockArguments {
 public:
  BlockArguments(sycl::handler& handler, const MoveLaunch& launch)
      : table_{reinterpret_cast<const uint8_t*>(launch.table)},
        image_(launch.shared_bytes / sizeof(gpu::Chunk) + 1, handler) {}

  template <class Kernel>
  Kernel make(sycl::nd_item<1> item) const {
    return Kernel(table_, item.get_group(0), reinterpret_cast<uint8_t*>(&image_[0]));
  }

 private:
  gpu::Table table_;
  sycl::local_accessor<gpu::Chunk> image_;
};

/// The compiler warns of a kernel that needs more of a device than fp16 and `kAspect`.
template <class Kernel, bool kHasTiles, sycl::aspect kAspect>
void launch_blocks(sycl::handler& handler, const MoveLaunch& launch) {
  const BlockArguments arguments(handler, launch);
  const sycl::nd_range<1> range(size_t{launch.blocks} * gpu::kBlockThreads, gpu::kBlockThreads);
  handler.parallel_for(
      range, [=](sycl::nd_item<1> item) [[sycl::reqd_work_group_size(gpu::kBlockThreads),
                                          sycl::device_has(sycl::aspect::fp16, kAspect)]] {
        const auto kernel = arguments.make<Kernel>(item);
        const bool goes_on = kernel.begin(item.get_local_id(0));
        if constexpr (kHasTiles) {
          sycl::group_barrier(item.get_group());
          if (goes_on) kernel.finish(item.get_local_id(0));
        }
      });
}

template <bool kHasFp64, class... Bodies>
void launch_bodies(sycl::queue& queue, const MoveLaunch& launch) {
  sycl::ext::oneapi::experimental::submit(queue, [&](sycl::handler& handler) {
    launch_blocks<gpu::Kernel<Bodies...>, (Bodies::kIsTiled || ...),
                  kHasFp64 ? sycl::aspect::fp64 : sycl::aspect::fp16>(handler, launch);
  });
}

}  // namespace restride::xpu
