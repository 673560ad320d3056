#pragma once

// The lock for process-wide state that a forked child goes on using.

#include <mutex>

namespace restride {

/// A mutex that is held across fork(), so that the child never inherits it locked by a thread it
/// does not have. Never lock one while holding another.
class ForkSafeMutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;

  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace restride
