// The kernels for a CPU device. One work-item does a whole block, line after line.

#include "backends/sycl/module/interpreted_team.h"
#include "backends/sycl/module/line_bodies.h"
#include "backends/sycl/module/move_entry.h"

namespace restride::gpu {
namespace {

/// One that only copies and fills compiles much sooner.
template <bool kComputes, bool kHasFp64>
class LineKernel : public Block {
 public:
  using Block::Block;

  void run() const {
    if (is_idle()) return;
    if constexpr (kComputes) {
      using Team = InterpretedTeam<kHasFp64, RegisterOf<256>>;
      if (job().body == kInterpretedTeam) return Team::run(team<Team>(0));
    }
    if (job().body != kTiledJob) {
      run(RowLines(table(), rows(), first_thread()));
      return;
    }
    const Tile own = tile();
    for (uint32_t t = 0; t < own.job.num_tasks; ++t) {
      const WarpTask task = own.table.at<WarpTask>(own.job.tasks_at)[t];
      if (task.first_thread == 0) run(TileLines(own, *own.table.at<TilePart>(task.part_at)));
    }
    write_image(own);
  }

 private:
  template <class Lines>
  void run(const Lines& lines) const {
    const MicroOp* const steps = table().template at<MicroOp>(lines.arguments().constants_at);
    if (steps[2].kind == MicroOp::Kind::kStore && steps[3].kind == MicroOp::Kind::kEnd) {
      copy_lines(lines, steps[1]);
    } else if constexpr (kComputes) {
      interpret_lines<kHasFp64>(lines, steps);
    }
  }
};

}  // namespace
}  // namespace restride::gpu

namespace restride::xpu {
namespace {

template <class Kernel>
void launch_as(sycl::queue& queue, const MoveLaunch& launch) {
  sycl::ext::oneapi::experimental::submit(queue, [&](sycl::handler& handler) {
    const BlockArguments arguments(handler, launch);
    handler.parallel_for(sycl::nd_range<1>(launch.blocks, 1),
                         [=](sycl::nd_item<1> item) [[sycl::reqd_work_group_size(1)]] {
                           arguments.make<Kernel>(item).run();
                         });
  });
}

}  // namespace

void launch_lines(sycl::queue& queue, const MoveLaunch& launch) {
  if (launch.kernel.plain_bytes > 0) {
    launch_as<gpu::LineKernel<false, false>>(queue, launch);
  } else if (launch.kernel.has_fp64) {
    launch_as<gpu::LineKernel<true, true>>(queue, launch);
  } else {
    launch_as<gpu::LineKernel<true, false>>(queue, launch);
  }
}

}  // namespace restride::xpu
