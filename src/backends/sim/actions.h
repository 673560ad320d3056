#pragma once

// What simulated streams run: plans, tasks, host functions and waits for other processes.

#include <memory>

#include "backends/sim/scheduler.h"
#include "runtime/device/backend.h"

namespace restride::sim {

/// Like a real device, it keeps no host memory alive. It fails if any is gone when its turn comes.
std::unique_ptr<Action> make_move_action(const runtime::Launch& launch);

std::unique_ptr<Action> make_task_action(const tasks::Task& task, const LaunchOptions& accesses);

std::unique_ptr<Action> make_function_action(StreamFunction function, const LaunchOptions& options);

std::unique_ptr<Action> make_peer_wait_action(std::function<void()> wait);

/// Stands for a kernel that the host runs itself.
std::unique_ptr<Action> make_turn_action(const LaunchOptions& accesses);

/// Sets `time` when it runs.
std::unique_ptr<Action> make_timestamp_action(std::shared_ptr<Time> time);

}  // namespace restride::sim
