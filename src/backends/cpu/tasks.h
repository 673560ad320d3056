#pragma once

// Runs the data-dependent kernels of src/tasks on the CPU.

#include "backends/cpu/options.h"

namespace restride::cpu {

/// On the thread pool.
void run_task(const tasks::Task& task, const Options& options);

}  // namespace restride::cpu
