#include "backends/sycl/module/kernels.h"
#include "gpu_platform.h"
#include "tasks/task.h"

namespace restride::xpu {
namespace {

struct SubGroup {
  using Half = gpu::NativeCodec<Float16>;
  using BFloat = gpu::NativeCodec<BFloat16>;
  /// The one size that all of Intel's devices have.
  static constexpr int kSize = 16;
  static constexpr bool kHasFastSubnormals = false;

  sycl::sub_group group;
  int lane;

  uint32_t shuffle(uint32_t word, int from) const {
    return sycl::select_from_group(group, word, from);
  }
  void sync() const { sycl::group_barrier(group); }
  static int64_t add(int64_t* address, int64_t amount) {  // NOLINT(*-non-const-parameter)
    return sycl::atomic_ref<int64_t, sycl::memory_order::relaxed, sycl::memory_scope::device>(
               *address)
        .fetch_add(amount);
  }
  /// The host reads findings only from a copy that follows the kernel.
  static void fence() {}
};

}  // namespace

void launch_task(sycl::queue& queue, const tasks::Task& task) {
  constexpr size_t kThreads = size_t{tasks::kWarpsPerBlock} * SubGroup::kSize;
  const sycl::nd_range<1> range(
      (task.items + tasks::kWarpsPerBlock - 1) / tasks::kWarpsPerBlock * kThreads, kThreads);
  std::visit(
      [&]<class Work>(const Work& work) {
        const tasks::Launched<Work> launched{work, task.items, task.findings, task.op};
        sycl::ext::oneapi::experimental::nd_launch(
            queue, range,
            [=](sycl::nd_item<1> item)
                [[sycl::reqd_sub_group_size(SubGroup::kSize),
                  sycl::device_has(sycl::aspect::fp16, sycl::aspect::atomic64)]] {
                  const sycl::sub_group group = item.get_sub_group();
                  launched.run(SubGroup{group, static_cast<int>(group.get_local_linear_id())},
                               static_cast<int64_t>(item.get_group(0) * tasks::kWarpsPerBlock +
                                                    group.get_group_linear_id()));
                });
      },
      task.work);
}

}  // namespace restride::xpu
