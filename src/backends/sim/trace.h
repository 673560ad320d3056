#pragma once

// The timeline that `simulate(trace=...)` writes.

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "backends/sim/scheduler.h"

namespace restride::sim {

/// Writes Chrome's trace format, which Perfetto opens: a process per device and a thread per
/// stream. Events go to a temporary file as they come, which takes the path's place at the end.
class Trace {
 public:
  /// Throws OSError.
  explicit Trace(const std::filesystem::path& path);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  void add_timeline(const Timeline& timeline, int device);
  void add_task(const Timeline& timeline, const Command& command, Time began);
  void add_race(const std::string& report);
  /// Throws OSError.
  void finish();

 private:
  double microseconds(Time time) const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  std::ofstream file_;
  std::vector<int> devices_;  // by timeline
  Time start_ = std::chrono::steady_clock::now();
};

}  // namespace restride::sim
