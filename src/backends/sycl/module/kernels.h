#pragma once

// The module's kernels, each launched from its own file so that they compile apart.

#include <sycl/sycl.hpp>

#include "backends/sycl/platform.h"

namespace restride::xpu {

void launch_copies(sycl::queue& queue, const MoveLaunch& launch);
void launch_interpreter(sycl::queue& queue, const MoveLaunch& launch);
void launch_lines(sycl::queue& queue, const MoveLaunch& launch);
void launch_task(sycl::queue& queue, const tasks::Task& task);

}  // namespace restride::xpu
