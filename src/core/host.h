#pragma once

#include <cstdint>
#include <optional>
#include <string>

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

struct Processor {
  std::string name = "unknown";
  std::string vendor = "unknown";
};

Processor read_processor();

}  // namespace restride
