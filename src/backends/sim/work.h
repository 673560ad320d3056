#pragma once

#include <memory>

#include "backends/sim/scheduler.h"
#include "runtime/backend.h"

namespace restride::sim {

/// Like a real device, it keeps no host memory alive. It fails if any is gone when its turn comes.
std::unique_ptr<Work> make_move_work(const Launch& launch);

std::unique_ptr<Work> make_task_work(const tasks::Task& task, const LaunchOptions& accesses);

std::unique_ptr<Work> make_function_work(StreamFunction function, const LaunchOptions& options);

/// Stands for a kernel that the host runs itself.
std::unique_ptr<Work> make_turn_work(const LaunchOptions& accesses);

/// Sets `time` when it runs.
std::unique_ptr<Work> make_timestamp_work(std::shared_ptr<Time> time);

}  // namespace restride::sim
