#pragma once

// A sycl::queue behind the interface of backends/sycl/platform.h.

#include <sycl/sycl.hpp>

#include "backends/sycl/platform.h"

namespace restride::xpu {

/// `outside` is the handle of another library's queue, or else 0.
std::unique_ptr<NativeQueue> adopt_queue(sycl::queue queue, uintptr_t outside);

}  // namespace restride::xpu
