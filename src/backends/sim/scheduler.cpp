#include "backends/sim/scheduler.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/text.h"
#include "runtime/device/interrupt.h"

namespace restride::sim {
namespace {

using std::chrono::steady_clock;

/// A command waits for one or two windows at most: 1024 small commands, or 256 MiB of host memory.
constexpr int64_t kWindow = 1024;
constexpr int64_t kHostBytesPerWeight = 256 * kKiB;
constexpr std::chrono::milliseconds kInterruptPeriod(50);
constexpr std::chrono::nanoseconds kDelayForPeers = std::chrono::milliseconds(5);

thread_local bool inside_function = false;

/// The timeline whose next command brings `timeline` forward, or null if that command is running
/// already.
Timeline* first_needed(Timeline* timeline) {
  while (!timeline->is_running) {
    const Point awaited = timeline->commands.front().awaited;
    if (awaited.timeline == nullptr || awaited.is_reached()) return timeline;
    timeline = awaited.timeline;
  }
  return nullptr;
}

}  // namespace

Scheduler::Scheduler(uint64_t seed, std::chrono::nanoseconds max_delay, Listener listener)
    : is_random_(seed != 0), random_(seed), max_delay_(max_delay), listener_(std::move(listener)) {}

bool Scheduler::is_inside_function() { return inside_function; }

Timeline& Scheduler::add_timeline(std::string name) {
  return timelines_.emplace_back(Timeline{static_cast<int>(timelines_.size()), std::move(name)});
}

void Scheduler::make_room(Lock& lock) {
  ++host_calls_;
  if (threads_.empty()) {
    threads_.emplace_back([self = shared_from_this()] { self->run_when_left_alone(); });
  }
  if (count_ < window_start_ + kWindow) return;
  const int64_t old = std::exchange(window_start_, count_);
  const auto is_recent = [&](const Timeline* timeline) {
    return timeline->commands.front().issued_at > old;
  };
  drive(
      lock, [&] { return std::ranges::all_of(busy_timelines_, is_recent); },
      /*waits_when_stuck=*/false);
  settled_ = std::max(settled_, old);
}

void Scheduler::push(Timeline& timeline, Command command, int64_t host_bytes) {
  command.issued_at = count_ += 1 + host_bytes / kHostBytesPerWeight;
  if (timeline.commands.empty()) busy_timelines_.push_back(&timeline);
  const bool involves_peers = command.action && command.action->involves_peers();
  timeline.commands.push_back(std::move(command));
  if (!involves_peers) return;
  std::erase_if(awaited_by_peers_, [](Point point) { return point.is_reached(); });
  awaited_by_peers_.push_back(timeline.end());
  news_.notify_all();
}

void Scheduler::run_until(Lock& lock, std::span<const Point> points) {
  ++host_calls_;
  drive(
      lock, [&] { return std::ranges::all_of(points, &Point::is_reached); },
      /*waits_when_stuck=*/true);
}

bool Scheduler::approach(Lock& lock, Point point) {
  while (!point.is_reached() && !stopped_ && may_start_a_task()) {
    Timeline* const timeline = first_needed(point.timeline);
    if (timeline == nullptr) break;
    start_next(lock, *timeline);
  }
  return point.is_reached();
}

void Scheduler::drive(Lock& lock, FunctionRef<bool()> is_done, bool waits_when_stuck) {
  Point goal;
  Time next_check = steady_clock::now() + kInterruptPeriod;
  while (!is_done()) {
    if (stopped_) fail<DeviceError>("the simulation ended while this thread was waiting for it");
    if (steady_clock::now() >= next_check) {
      ++host_calls_;
      lock.unlock();
      runtime::check_while_waiting();
      lock.lock();
      next_check = steady_clock::now() + kInterruptPeriod;
      continue;
    }
    if (!may_start_a_task()) {
      task_ended_.wait_until(lock, std::min(next_check, turn_ends_));
      continue;
    }
    if (goal.timeline == nullptr || goal.is_reached() || first_needed(goal.timeline) == nullptr) {
      goal = pick_goal();
    }
    if (goal.timeline != nullptr) {
      start_next(lock, *first_needed(goal.timeline));
    } else if (waits_when_stuck) {
      task_ended_.wait_until(lock, next_check);
    } else {
      return;
    }
  }
}

/// No timeline if every command is held up by a running function.
Point Scheduler::pick_goal() {
  if (is_random_ && !busy_timelines_.empty() && random_() % 2 == 0) {
    Timeline* const timeline = busy_timelines_[random_() % busy_timelines_.size()];
    const auto commands = static_cast<int64_t>(random_() % timeline->commands.size()) + 1;
    if (first_needed(timeline) != nullptr) return {timeline, timeline->done + commands};
  }
  Timeline* newest = nullptr;
  for (Timeline* timeline : busy_timelines_) {
    if ((newest == nullptr ||
         timeline->commands.back().issued_at > newest->commands.back().issued_at) &&
        first_needed(timeline) != nullptr) {
      newest = timeline;
    }
  }
  return newest != nullptr ? newest->end() : Point();
}

Point Scheduler::goal_of_peers() {
  std::erase_if(awaited_by_peers_, [](Point point) { return point.is_reached(); });
  const auto found = std::ranges::find_if(
      awaited_by_peers_, [](Point point) { return first_needed(point.timeline) != nullptr; });
  return found != awaited_by_peers_.end() ? *found : Point();
}

bool Scheduler::may_start_a_task() const {
  return turn_ == nullptr || steady_clock::now() >= turn_ends_;
}

void Scheduler::start_next(Lock& lock, Timeline& timeline) {
  const Action* const action = timeline.commands.front().action.get();
  const bool hands_over = action != nullptr && action->may_block();
  if (hands_over && function_threads_ == unfinished_functions_) {
    threads_.emplace_back([self = shared_from_this()] { self->serve_functions(); });
    ++function_threads_;
  }
  timeline.is_running = true;
  timeline.waits_for_peers = action != nullptr && action->involves_peers();
  turn_ = timeline.waits_for_peers ? nullptr : &timeline;
  turn_ends_ = hands_over ? steady_clock::now() + max_delay_ : Time::max();
  if (!hands_over) {
    run_next(lock, timeline);
    return;
  }
  ++unfinished_functions_;
  ready_functions_.push_back(&timeline);
  function_ready_.notify_one();
}

void Scheduler::run_next(Lock& lock, Timeline& timeline) {
  Command& command = timeline.commands.front();
  const Time began = listener_ ? steady_clock::now() : Time();
  if (std::unique_ptr<Action> action = std::move(command.action)) {
    std::optional<std::string> cause;
    lock.unlock();
    try {
      action->run();
    } catch (const std::exception& error) {
      cause = error.what();
    } catch (...) {
      cause = "an exception of an unknown type";
    }
    action.reset();
    lock.lock();
    if (cause && !error_) {
      const Operation operation =
          command.operation ? *command.operation : Operation{"a kernel", {}};
      error_ = fmt::format("{}, enqueued on {} at {}, failed: {}", quote(operation.name),
                           timeline.name, to_string(operation.site), *cause);
    }
  }
  if (listener_) listener_(timeline, command, began);
  timeline.commands.pop_front();
  ++timeline.done;
  timeline.is_running = false;
  if (timeline.commands.empty()) std::erase(busy_timelines_, &timeline);
  if (turn_ == &timeline) turn_ = nullptr;
  task_ended_.notify_all();
}

void Scheduler::serve_functions() {
  inside_function = true;
  Lock lock(mutex_);
  while (true) {
    function_ready_.wait(lock, [&] { return stopped_ || !ready_functions_.empty(); });
    if (ready_functions_.empty()) return;
    Timeline& timeline = *ready_functions_.front();
    ready_functions_.pop_front();
    run_next(lock, timeline);
    --unfinished_functions_;
  }
}

void Scheduler::run_when_left_alone() {
  Lock lock(mutex_);
  Time idle_since;
  for (int64_t calls = -1; !stopped_;) {
    if (std::exchange(calls, host_calls_) != host_calls_) idle_since = steady_clock::now();
    const auto idle = steady_clock::now() - idle_since;
    Point goal;
    if (may_start_a_task() && idle >= std::min(max_delay_, kDelayForPeers)) {
      goal = idle >= max_delay_ ? pick_goal() : goal_of_peers();
    }
    if (goal.timeline != nullptr) {
      try {
        start_next(lock, *first_needed(goal.timeline));
        continue;
      } catch (const std::system_error&) {
        calls = -1;  // no thread for a function; the host's next wait tries again, and says so
      }
    }
    const auto pause =
        awaited_by_peers_.empty() ? max_delay_ : std::min(max_delay_, kDelayForPeers);
    const bool is_held_up = idle >= pause && !busy_timelines_.empty();
    (is_held_up ? task_ended_ : news_).wait_for(lock, pause);
  }
}

std::optional<int64_t> Scheduler::progress() const {
  int64_t done = 0;
  for (const Timeline& timeline : timelines_) {
    if (timeline.is_running && !timeline.waits_for_peers) return std::nullopt;
    done += timeline.done;
  }
  return done;
}

std::optional<std::string> Scheduler::take_error() { return std::exchange(error_, std::nullopt); }

void Scheduler::stop(Lock& lock) {
  stopped_ = true;
  task_ended_.wait(lock, [&] { return turn_ == nullptr || turn_ends_ != Time::max(); });
  listener_ = nullptr;
  std::vector<std::unique_ptr<Action>> dropped;
  for (Timeline* timeline : busy_timelines_) {
    for (Command& command : timeline->commands) dropped.push_back(std::move(command.action));
  }
  // A function that never returns must not hang the process. It keeps its own memory alive.
  const bool joins = unfinished_functions_ == 0;
  std::vector<std::thread> threads = std::move(threads_);
  lock.unlock();
  for (std::condition_variable* condition : {&task_ended_, &function_ready_, &news_}) {
    condition->notify_all();
  }
  for (std::thread& thread : threads) joins ? thread.join() : thread.detach();
  dropped.clear();
  lock.lock();
}

}  // namespace restride::sim
