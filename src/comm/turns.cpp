#include "comm/turns.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "comm/waiting.h"
#include "core/fork.h"
#include "runtime/interrupt.h"
#include "runtime/thread_pool.h"

namespace restride {

struct Turns::Line {
  void serve() {
    std::unique_lock lock(mutex);
    const auto can_start = [&] { return !jobs.empty() && !is_busy; };
    while (on_job.wait_for(lock, Seconds(1), can_start) || !jobs.empty()) {
      if (!can_start()) continue;
      {
        const std::function<void()> job = std::move(jobs.front());
        jobs.pop_front();
        is_busy = true;
        lock.unlock();
        job();
        // Before the job lets go of its tensors, whose owners may take their time.
        end_turn();
      }
      lock.lock();
    }
    has_thread = false;
  }

  void end_turn() {
    const std::scoped_lock lock(mutex);
    is_busy = false;
    (jobs.empty() ? on_free : on_job).notify_all();
  }

  std::mutex mutex;
  std::condition_variable on_job;
  std::condition_variable on_free;
  std::deque<std::function<void()>> jobs;
  bool is_busy = false;
  bool has_thread = false;
};

// A forked child must not destroy the conditions, on which the parent's thread was waiting.
Turns::Turns()
    : line_(new Line, [fork = ForkDetector()](const Line* line) {
        if (!fork.has_forked()) delete line;
      }) {}

Turns::Turn::Turn(Turns& turns) : line_(*turns.line_) {
  std::unique_lock lock(line_.mutex);
  while (line_.is_busy || !line_.jobs.empty()) {
    if (line_.on_free.wait_for(lock, kNap) == std::cv_status::no_timeout) continue;
    lock.unlock();
    interrupt_check.load()();
    lock.lock();
  }
  line_.is_busy = true;
}

Turns::Turn::~Turn() { line_.end_turn(); }

void Turns::submit(std::function<void()> job) {
  const std::scoped_lock lock(line_->mutex);
  if (!line_->has_thread) start_thread([line = line_] { line->serve(); });
  line_->has_thread = true;
  line_->jobs.push_back(std::move(job));
  line_->on_job.notify_one();
}

}  // namespace restride
