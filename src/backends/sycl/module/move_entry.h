#pragma once

#include "backends/gpu/kernels/kernel.h"
#include "backends/sycl/module/kernels.h"

namespace restride::xpu {

/// A table without tiles needs neither local memory nor a barrier.
template <class... Bodies>
void launch_bodies(sycl::queue& queue, const MoveLaunch& launch) {
  using Kernel = gpu::Kernel<Bodies...>;
  const gpu::Table table{reinterpret_cast<const uint8_t*>(launch.table)};
  const sycl::nd_range<1> range(size_t{launch.blocks} * gpu::kBlockThreads, gpu::kBlockThreads);
  sycl::ext::oneapi::experimental::submit(queue, [&](sycl::handler& handler) {
    if constexpr ((Bodies::kIsTiled || ...)) {
      const sycl::local_accessor<gpu::Chunk> image(launch.shared_bytes / sizeof(gpu::Chunk) + 1,
                                                   handler);
      handler.parallel_for(
          range, [=](sycl::nd_item<1> item) [[sycl::reqd_work_group_size(gpu::kBlockThreads)]] {
            const Kernel kernel(table, item.get_group(0), reinterpret_cast<uint8_t*>(&image[0]));
            const bool is_tiled = kernel.begin(item.get_local_id(0));
            sycl::group_barrier(item.get_group());
            if (is_tiled) kernel.finish(item.get_local_id(0));
          });
    } else {
      handler.parallel_for(
          range, [=](sycl::nd_item<1> item) [[sycl::reqd_work_group_size(gpu::kBlockThreads)]] {
            Kernel(table, item.get_group(0), nullptr).begin(item.get_local_id(0));
          });
    }
  });
}

}  // namespace restride::xpu
