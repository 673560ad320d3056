#pragma once

// Host functions in a GPU's stream, and the errors that they leave behind.

#include <list>
#include <mutex>
#include <string>

#include "restride/runtime/stream.h"

namespace restride::gpu {

/// What failed on a stream, until a synchronization reports it. Thread-safe.
class Failures {
 public:
  void add(std::string message);
  /// Throws the oldest, if there is one, as a DeviceError.
  void report();

 private:
  std::mutex mutex_;
  std::list<std::string> messages_;
};

/// A user's function on a stream.
struct HostCall {
  StreamFunction function;
  LaunchOptions options;
  Failures& failures;

  /// Runs a HostCall and deletes it. The driver's own thread may not call the driver, as a tensor
  /// that is freed here might, so this happens on another.
  static void run(void* pointer);
  /// For a driver that is loaded, and would wait for `run` as the process exits. By then a Python
  /// function can no longer finish.
  static void abandon_at_exit();
};

}  // namespace restride::gpu
