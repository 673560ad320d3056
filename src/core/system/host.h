#pragma once

// The cores and memory that this process may really use.

#include <cstdint>
#include <optional>
#include <string>

#include "core/system/settings.h"

namespace restride {

/// The tightest limits on the way from a process's control group to the root.
struct CgroupLimits {
  std::optional<int64_t> cpus;  // the quota, rounded up
  std::optional<int64_t> memory_bytes;
};

/// `membership` is a file like /proc/self/cgroup and `root` the mount; versions 1 and 2 both work.
CgroupLimits read_cgroup_limits(const std::string& membership, const std::string& root);

/// What this process may use of the machine, under its affinity mask and control groups.
struct HostResources {
  int64_t cpus = 1;
  int64_t memory_bytes = 0;
  int64_t last_level_cache_bytes = 0;
};

HostResources read_host_resources();

/// This rank's share of the CPUs that its launcher has, and no more than it is bound to. A launcher
/// that binds each rank to its own cores has divided them already.
int64_t cpus_of_rank(const Settings& settings);

/// Whether another thread of this process is computing, waiting for a core, or waiting for a disk.
bool has_other_busy_threads();

struct Processor {
  std::string name = "unknown";
  std::string vendor = "unknown";
};

Processor read_processor();

}  // namespace restride
