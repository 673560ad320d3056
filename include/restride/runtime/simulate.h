#pragma once

// Simulated devices, on which a missing wait fails every time, with no GPU.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "restride/core/export.h"

namespace restride {

/// Which devices can use each other's memory: on a ring or a line, those with neighbouring indices.
enum class PeerAccess : uint8_t { kAll, kNone, kRing, kLine };

RESTRIDE_API PeerAccess parse_peer_access(std::string_view name);
RESTRIDE_API std::string_view to_string(PeerAccess access);

struct SimulateOptions {
  /// From 1 to 64.
  int64_t devices = 4;
  PeerAccess peer_access = PeerAccess::kAll;
  /// Picks the order of unordered work. 0 always runs the newest first.
  uint64_t seed = 0;
  /// Whether to look for races.
  bool check = true;
  /// Work is held back until something needs it, or the host has left the devices alone for this
  /// many seconds.
  double max_delay = 0.5;
  /// If set, where to write a trace that Perfetto opens.
  std::filesystem::path trace{};

  /// Of each device.
  int64_t total_memory = int64_t{16} << 30;
  bool has_fp16 = true;
  bool has_fp64 = true;
  bool has_atomic64 = true;
  bool has_bfloat16_conversions = true;
};

/// While it runs, the devices "sim:N" exist, for all threads. One runs at a time. Its tensors,
/// streams and events may outlive it, but using them then throws DeviceError.
class RESTRIDE_API Simulation {
 public:
  explicit Simulation(const SimulateOptions& options = {});
  /// Finishes if need be, and prints what `finish` would have thrown.
  ~Simulation();
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;

  /// A report for each distinct race so far, up to 100.
  std::vector<std::string> races() const;

  /// Runs what is left and removes the devices. Throws RaceError if there was a race, and else any
  /// error that no synchronization has thrown. A second call does nothing.
  void finish();
  /// Removes the devices without running or reporting anything more.
  void abandon();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

inline Simulation simulate(const SimulateOptions& options = {}) { return Simulation(options); }

}  // namespace restride
