#include "backends/sim/scheduler.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/text.h"
#include "runtime/interrupt.h"

namespace restride::sim {
namespace {

using std::chrono::steady_clock;

/// A task waits for one or two windows at most: 1024 small tasks, or 256 MiB of host memory.
constexpr int64_t kWindow = 1024;
constexpr int64_t kHostBytesPerWeight = 256 * kKiB;
constexpr std::chrono::milliseconds kInterruptPeriod(50);

thread_local bool inside_function = false;

/// The lane whose next task brings `lane` forward, or null if that task is running already.
Lane* first_needed(Lane* lane) {
  while (!lane->is_running) {
    const Point awaited = lane->tasks.front().awaited;
    if (awaited.lane == nullptr || awaited.is_reached()) return lane;
    lane = awaited.lane;
  }
  return nullptr;
}

}  // namespace

Scheduler::Scheduler(uint64_t seed, std::chrono::nanoseconds max_delay, Observer observer)
    : is_random_(seed != 0), random_(seed), max_delay_(max_delay), observer_(std::move(observer)) {}

bool Scheduler::is_inside_function() { return inside_function; }

Lane& Scheduler::add_lane(std::string name) {
  return lanes_.emplace_back(Lane{static_cast<int>(lanes_.size()), std::move(name)});
}

void Scheduler::make_room(Lock& lock) {
  ++host_calls_;
  if (threads_.empty()) {
    threads_.emplace_back([self = shared_from_this()] { self->run_when_left_alone(); });
  }
  if (count_ < window_start_ + kWindow) return;
  const int64_t old = std::exchange(window_start_, count_);
  const auto is_recent = [&](const Lane* lane) { return lane->tasks.front().issued_at > old; };
  drive(
      lock, [&] { return std::ranges::all_of(busy_lanes_, is_recent); },
      /*waits_when_stuck=*/false);
  settled_ = std::max(settled_, old);
}

void Scheduler::push(Lane& lane, Task task, int64_t host_bytes) {
  task.issued_at = count_ += 1 + host_bytes / kHostBytesPerWeight;
  if (lane.tasks.empty()) busy_lanes_.push_back(&lane);
  lane.tasks.push_back(std::move(task));
}

void Scheduler::run_until(Lock& lock, std::span<const Point> points) {
  ++host_calls_;
  drive(
      lock, [&] { return std::ranges::all_of(points, &Point::is_reached); },
      /*waits_when_stuck=*/true);
}

bool Scheduler::approach(Lock& lock, Point point) {
  while (!point.is_reached() && !stopped_ && may_start_a_task()) {
    Lane* const lane = first_needed(point.lane);
    if (lane == nullptr) break;
    start_next(lock, *lane);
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
      interrupt_check.load()();
      lock.lock();
      next_check = steady_clock::now() + kInterruptPeriod;
      continue;
    }
    if (!may_start_a_task()) {
      task_ended_.wait_until(lock, std::min(next_check, turn_ends_));
      continue;
    }
    if (goal.lane == nullptr || goal.is_reached() || first_needed(goal.lane) == nullptr) {
      goal = pick_goal();
    }
    if (goal.lane != nullptr) {
      start_next(lock, *first_needed(goal.lane));
    } else if (waits_when_stuck) {
      task_ended_.wait_until(lock, next_check);
    } else {
      return;
    }
  }
}

/// No lane if every task is held up by a running function.
Point Scheduler::pick_goal() {
  if (is_random_ && !busy_lanes_.empty() && random_() % 2 == 0) {
    Lane* const lane = busy_lanes_[random_() % busy_lanes_.size()];
    const auto tasks = static_cast<int64_t>(random_() % lane->tasks.size()) + 1;
    if (first_needed(lane) != nullptr) return {lane, lane->done + tasks};
  }
  Lane* newest = nullptr;
  for (Lane* lane : busy_lanes_) {
    if ((newest == nullptr || lane->tasks.back().issued_at > newest->tasks.back().issued_at) &&
        first_needed(lane) != nullptr) {
      newest = lane;
    }
  }
  return newest != nullptr ? newest->end() : Point();
}

bool Scheduler::may_start_a_task() const {
  return turn_ == nullptr || steady_clock::now() >= turn_ends_;
}

void Scheduler::start_next(Lock& lock, Lane& lane) {
  const Work* const work = lane.tasks.front().work.get();
  const bool hands_over = work != nullptr && work->may_block();
  if (hands_over && function_threads_ == unfinished_functions_) {
    threads_.emplace_back([self = shared_from_this()] { self->serve_functions(); });
    ++function_threads_;
  }
  lane.is_running = true;
  turn_ = &lane;
  turn_ends_ = hands_over ? steady_clock::now() + max_delay_ : Time::max();
  if (!hands_over) {
    run_next(lock, lane);
    return;
  }
  ++unfinished_functions_;
  ready_functions_.push_back(&lane);
  function_ready_.notify_one();
}

void Scheduler::run_next(Lock& lock, Lane& lane) {
  Task& task = lane.tasks.front();
  const Time began = observer_ ? steady_clock::now() : Time();
  if (std::unique_ptr<Work> work = std::move(task.work)) {
    std::optional<std::string> cause;
    lock.unlock();
    try {
      work->run();
    } catch (const std::exception& error) {
      cause = error.what();
    } catch (...) {
      cause = "an exception of an unknown type";
    }
    work.reset();
    lock.lock();
    if (cause && !error_) {
      const Operation operation = task.operation ? *task.operation : Operation{"a kernel", {}};
      error_ = fmt::format("{}, enqueued on {} at {}, failed: {}", quote(operation.name), lane.name,
                           to_string(operation.site), *cause);
    }
  }
  if (observer_) observer_(lane, task, began);
  lane.tasks.pop_front();
  ++lane.done;
  lane.is_running = false;
  if (lane.tasks.empty()) std::erase(busy_lanes_, &lane);
  if (turn_ == &lane) turn_ = nullptr;
  task_ended_.notify_all();
}

void Scheduler::serve_functions() {
  inside_function = true;
  Lock lock(mutex_);
  while (true) {
    function_ready_.wait(lock, [&] { return stopped_ || !ready_functions_.empty(); });
    if (ready_functions_.empty()) return;
    Lane& lane = *ready_functions_.front();
    ready_functions_.pop_front();
    run_next(lock, lane);
    --unfinished_functions_;
  }
}

void Scheduler::run_when_left_alone() {
  Lock lock(mutex_);
  while (!stopped_) {
    const int64_t calls = host_calls_;
    stopping_.wait_for(lock, max_delay_, [&] { return stopped_; });
    while (!stopped_ && calls == host_calls_ && !busy_lanes_.empty()) {
      const Point goal = may_start_a_task() ? pick_goal() : Point();
      if (goal.lane == nullptr) {
        task_ended_.wait_for(lock, max_delay_);
        continue;
      }
      try {
        start_next(lock, *first_needed(goal.lane));
      } catch (const std::system_error&) {
        break;  // no thread for a function; the host's next wait tries again, and says so
      }
    }
  }
}

std::optional<std::string> Scheduler::take_error() { return std::exchange(error_, std::nullopt); }

void Scheduler::stop(Lock& lock) {
  stopped_ = true;
  task_ended_.wait(lock, [&] { return turn_ == nullptr || turn_ends_ != Time::max(); });
  observer_ = nullptr;
  std::vector<std::unique_ptr<Work>> dropped;
  for (Lane* lane : busy_lanes_) {
    for (Task& task : lane->tasks) dropped.push_back(std::move(task.work));
  }
  // A function that never returns must not hang the process. It keeps its own memory alive.
  const bool joins = unfinished_functions_ == 0;
  std::vector<std::thread> threads = std::move(threads_);
  lock.unlock();
  for (std::condition_variable* condition : {&task_ended_, &function_ready_, &stopping_}) {
    condition->notify_all();
  }
  for (std::thread& thread : threads) joins ? thread.join() : thread.detach();
  dropped.clear();
  lock.lock();
}

}  // namespace restride::sim
