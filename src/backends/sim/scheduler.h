#pragma once

// Decides when the work of simulated streams runs. Work is held back until the host needs some of
// it. The newest work then goes first, as far as waits allow, which is the order that turns a
// missing wait into stale data; a seed other than 0 mixes in random picks. One task runs at a time,
// so the order is a function of the seed and the program. Only a pause of `max_delay` changes that:
// work starts by itself when the host makes no call for so long, and other streams go on beside a
// function that takes so long.

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <span>
#include <thread>
#include <vector>

#include "backends/sim/operation.h"
#include "core/function_ref.h"

namespace restride::sim {

using Time = std::chrono::steady_clock::time_point;

/// It is run and destroyed with no lock held.
class Work {
 public:
  virtual ~Work() = default;
  virtual void run() = 0;
  /// Such work runs on a thread of its own.
  virtual bool may_block() const { return false; }
};

struct Lane;

/// Reached once the lane has done that many tasks.
struct Point {
  Lane* lane = nullptr;
  int64_t position = 0;

  bool is_reached() const;
};

/// Work, or a wait.
struct Task {
  std::unique_ptr<Work> work{};
  std::shared_ptr<const Operation> operation{};
  Point awaited{};
  int64_t issued_at = 0;  // on the scheduler's count
};

/// A stream's tasks.
struct Lane {
  int number = 0;
  std::string name;
  std::deque<Task> tasks{};
  int64_t done = 0;
  bool is_running = false;

  Point end() { return {this, done + std::ssize(tasks)}; }
};

inline bool Point::is_reached() const { return lane->done >= position; }

/// Every method but `lock` needs the lock, and those that take it may drop it for a while.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  using Lock = std::unique_lock<std::mutex>;
  /// Told of each task as it ends, under the lock.
  using Observer = std::function<void(const Lane&, const Task&, Time began)>;

  Scheduler(uint64_t seed, std::chrono::nanoseconds max_delay, Observer observer);

  Lock lock() { return Lock(mutex_); }
  Lane& add_lane(std::string name);

  /// Call before adding tasks. Like a real queue it has a limit, so this may run old ones.
  void make_room(Lock& lock);
  /// A task weighs 1, and more if it holds on to host memory.
  void push(Lane& lane, Task task, int64_t host_bytes = 0);

  void run_until(Lock& lock, std::span<const Point> points);
  /// Runs what `point` needs, short of waiting for a function. True if it is reached.
  bool approach(Lock& lock, Point point);

  /// The weight of all tasks so far.
  int64_t count() const { return count_; }
  /// Whether `make_room` has run what was issued by then. Unlike a task's being done, this depends
  /// on neither the seed nor timing.
  bool is_settled(int64_t count) const { return count <= settled_; }

  /// The first failure since the last call.
  std::optional<std::string> take_error();

  /// Drops the tasks that have not begun, and ends the threads.
  void stop(Lock& lock);
  bool is_stopped() const { return stopped_; }

  /// Whether the calling thread is one that runs functions.
  static bool is_inside_function();

 private:
  void drive(Lock& lock, FunctionRef<bool()> is_done, bool waits_when_stuck);
  Point pick_goal();
  bool may_start_a_task() const;
  void start_next(Lock& lock, Lane& lane);
  void run_next(Lock& lock, Lane& lane);
  void serve_functions();
  void run_when_left_alone();

  std::mutex mutex_;
  std::condition_variable task_ended_;
  std::condition_variable function_ready_;
  std::condition_variable stopping_;

  bool is_random_;
  std::mt19937_64 random_;
  std::chrono::nanoseconds max_delay_;
  Observer observer_;

  std::deque<Lane> lanes_;
  std::vector<Lane*> busy_lanes_;  // those with tasks
  int64_t count_ = 0;
  int64_t window_start_ = 0;
  int64_t settled_ = 0;
  int64_t host_calls_ = 0;
  std::optional<std::string> error_;
  bool stopped_ = false;

  Lane* turn_ = nullptr;  // the lane that started a task last, while it runs
  Time turn_ends_;
  std::deque<Lane*> ready_functions_;
  int unfinished_functions_ = 0;
  int function_threads_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace restride::sim
