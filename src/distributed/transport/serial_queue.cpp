#include "distributed/transport/serial_queue.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "core/system/fork.h"
#include "distributed/transport/waiting.h"
#include "runtime/device/interrupt.h"
#include "runtime/device/thread_pool.h"

namespace restride::distributed {

struct SerialQueue::State {
  bool is_busy() const { return holder.load(std::memory_order_relaxed) != std::thread::id(); }
  bool can_start() const { return !jobs.empty() && !is_busy(); }
  void acquire() { holder.store(std::this_thread::get_id(), std::memory_order_relaxed); }

  void release() {
    const std::scoped_lock lock(mutex);
    holder.store({}, std::memory_order_relaxed);
    (jobs.empty() || !may_have_thread ? on_free : on_job).notify_all();
  }

  void run_front(std::unique_lock<std::mutex>& lock) {
    {
      const std::function<void()> job = std::move(jobs.front());
      jobs.pop_front();
      acquire();
      lock.unlock();
      job();
      // Before the job lets go of its tensors, whose owners may take their time.
      release();
    }
    lock.lock();
  }

  void serve() {
    std::unique_lock lock(mutex);
    while (on_job.wait_for(lock, Seconds(1), [&] { return can_start(); }) || !jobs.empty()) {
      if (can_start()) run_front(lock);
    }
    has_thread = false;
  }

  std::mutex mutex;
  std::condition_variable on_job;
  std::condition_variable on_free;
  std::deque<std::function<void()>> jobs;
  std::atomic<std::thread::id> holder;
  bool may_have_thread = true;
  bool has_thread = false;
};

// A forked child must not destroy the conditions, on which the parent's thread was waiting.
SerialQueue::SerialQueue(bool has_thread)
    : state_(new State, [fork = ForkDetector()](const State* state) {
        if (!fork.has_forked()) delete state;
      }) {
  state_->may_have_thread = has_thread;
}

SerialQueue::Lock::Lock(SerialQueue& queue) {
  if (queue.is_held()) return;
  State& state = *queue.state_;
  std::unique_lock lock(state.mutex);
  while (state.is_busy() || !state.jobs.empty()) {
    if (!state.may_have_thread && state.can_start()) {
      state.run_front(lock);
    } else if (state.on_free.wait_for(lock, kPollPeriod) == std::cv_status::timeout) {
      lock.unlock();
      runtime::check_while_waiting();
      lock.lock();
    }
  }
  state.acquire();
  state_ = &state;
}

SerialQueue::Lock::~Lock() {
  if (state_ != nullptr) state_->release();
}

void SerialQueue::submit(std::function<void()> job) {
  const std::scoped_lock lock(state_->mutex);
  if (state_->may_have_thread && !state_->has_thread) {
    runtime::start_thread([state = state_] { state->serve(); });
    state_->has_thread = true;
  }
  state_->jobs.push_back(std::move(job));
  state_->on_job.notify_one();
}

bool SerialQueue::run_next() {
  std::unique_lock lock(state_->mutex);
  if (state_->may_have_thread || !state_->can_start()) return false;
  state_->run_front(lock);
  return true;
}

bool SerialQueue::is_held() const {
  return state_->holder.load(std::memory_order_relaxed) == std::this_thread::get_id();
}

}  // namespace restride::distributed
