#pragma once

// Decides when the work of simulated streams runs. Work is held back until the host needs some of
// it. The newest work then goes first, as far as waits allow, which is the order that turns a
// missing wait into stale data; a seed other than 0 mixes in random picks. One command runs at a
// time, so the order is a function of the seed and the program. Only a pause of `max_delay` changes
// that: work starts by itself when the host makes no call for so long, and other streams go on
// beside a function that takes so long. Work that other processes wait for starts after a shorter
// pause, and holds up no other stream.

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

#include "backends/sim/check/operation.h"
#include "core/function_ref.h"

namespace restride::sim {

using Time = std::chrono::steady_clock::time_point;

/// What a command does. It is run and destroyed with no lock held.
class Action {
 public:
  virtual ~Action() = default;
  virtual void run() = 0;
  /// Such an action runs on a thread of its own.
  virtual bool may_block() const { return false; }
  /// It blocks until other processes have run theirs, as they do until it has run.
  virtual bool involves_peers() const { return false; }
};

struct Timeline;

/// Reached once the timeline has done that many commands.
struct Point {
  Timeline* timeline = nullptr;
  int64_t position = 0;

  bool is_reached() const;
};

/// An action, or a wait.
struct Command {
  std::unique_ptr<Action> action{};
  std::shared_ptr<const Operation> operation{};
  Point awaited{};
  int64_t issued_at = 0;  // on the scheduler's count
};

/// A stream's commands.
struct Timeline {
  int number = 0;
  std::string name;
  std::deque<Command> commands{};
  int64_t done = 0;
  bool is_running = false;
  /// The command that is running does.
  bool waits_for_peers = false;

  Point end() { return {this, done + std::ssize(commands)}; }
};

inline bool Point::is_reached() const { return timeline->done >= position; }

/// Every method but `lock` needs the lock, and those that take it may drop it for a while.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  using Lock = std::unique_lock<std::mutex>;
  /// Told of each command as it ends, under the lock.
  using Listener = std::function<void(const Timeline&, const Command&, Time began)>;

  Scheduler(uint64_t seed, std::chrono::nanoseconds max_delay, Listener listener);

  Lock lock() { return Lock(mutex_); }
  Timeline& add_timeline(std::string name);

  /// Call before adding commands. Like a real queue it has a limit, so this may run old ones.
  void make_room(Lock& lock);
  /// A command weighs 1, and more if it holds on to host memory.
  void push(Timeline& timeline, Command command, int64_t host_bytes = 0);

  void run_until(Lock& lock, std::span<const Point> points);
  /// Runs what `point` needs, short of waiting for a function. True if it is reached.
  bool approach(Lock& lock, Point point);

  /// The weight of all commands so far.
  int64_t count() const { return count_; }
  /// Whether `make_room` has run what was issued by then. Unlike a command's being done, this
  /// depends on neither the seed nor timing.
  bool is_settled(int64_t count) const { return count <= settled_; }

  /// How many commands have run. Nothing while one is running that does not wait for peers.
  std::optional<int64_t> progress() const;

  /// The first failure since the last call.
  std::optional<std::string> take_error();

  /// Drops the commands that have not begun, and ends the threads.
  void stop(Lock& lock);
  bool is_stopped() const { return stopped_; }

  /// Whether the calling thread is one that runs functions.
  static bool is_inside_function();

 private:
  void drive(Lock& lock, FunctionRef<bool()> is_done, bool waits_when_stuck);
  Point pick_goal();
  Point goal_of_peers();
  bool may_start_a_task() const;
  void start_next(Lock& lock, Timeline& timeline);
  void run_next(Lock& lock, Timeline& timeline);
  void serve_functions();
  void run_when_left_alone();

  std::mutex mutex_;
  std::condition_variable task_ended_;
  std::condition_variable function_ready_;
  std::condition_variable news_;  // for the thread that runs work when the host does not

  bool is_random_;
  std::mt19937_64 random_;
  std::chrono::nanoseconds max_delay_;
  Listener listener_;

  std::deque<Timeline> timelines_;
  std::vector<Timeline*> busy_timelines_;  // those with commands
  std::vector<Point> awaited_by_peers_;
  int64_t count_ = 0;
  int64_t window_start_ = 0;
  int64_t settled_ = 0;
  int64_t host_calls_ = 0;
  std::optional<std::string> error_;
  bool stopped_ = false;

  Timeline* turn_ = nullptr;  // the timeline that started a command last, while it runs
  Time turn_ends_;
  std::deque<Timeline*> ready_functions_;
  int unfinished_functions_ = 0;
  int function_threads_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace restride::sim
