#pragma once

// Keeps the calls of a group in order, whichever thread runs them.

#include <functional>
#include <memory>

namespace restride::distributed {

/// Runs calls one at a time, in the order in which they are made: on the caller's thread, or on one
/// in the background that lives only while there is use for it.
class SerialQueue {
  struct State;

 public:
  /// Waits for the earlier calls, and holds up later ones while it lives. It does nothing on a
  /// thread that holds the queue already.
  class Lock {
   public:
    explicit Lock(SerialQueue& queue);
    ~Lock();
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;

   private:
    State* state_ = nullptr;
  };

  /// Without a thread, jobs wait for a Lock or for `run_next`.
  explicit SerialQueue(bool has_thread = true);

  /// `job` does not throw. It may own this object.
  void submit(std::function<void()> job);
  /// For a queue without a thread. False if no job can start now.
  bool run_next();
  /// Whether the calling thread has a Lock, or is running a job.
  bool is_held() const;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace restride::distributed
