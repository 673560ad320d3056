#include "core/system/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "core/arithmetic.h"
#include "core/text.h"

namespace restride {
namespace {

std::optional<int64_t> read_number(const std::string& path, size_t field = 0) {
  std::string line;
  std::getline(std::ifstream(path), line);
  const std::vector<std::string_view> fields = split(line, ' ');
  const auto value = field < fields.size() ? parse_size(fields[field]) : std::nullopt;
  return value > 0 ? value : std::nullopt;
}

void tighten(std::optional<int64_t>& limit, std::optional<int64_t> value) {
  if (value && (!limit || *value < *limit)) limit = value;
}

std::optional<int64_t> cpus_of(std::optional<int64_t> quota, std::optional<int64_t> period) {
  if (!quota || !period) return std::nullopt;
  return ceil_div(*quota, *period);
}

void read_group(const std::string& folder, CgroupLimits& limits) {
  tighten(limits.cpus,
          cpus_of(read_number(folder + "/cpu.max"), read_number(folder + "/cpu.max", 1)));
  tighten(limits.cpus, cpus_of(read_number(folder + "/cpu.cfs_quota_us"),
                               read_number(folder + "/cpu.cfs_period_us")));
  tighten(limits.memory_bytes, read_number(folder + "/memory.max"));
  tighten(limits.memory_bytes, read_number(folder + "/memory.limit_in_bytes"));
}

int64_t affinity_cpus(pid_t process = 0) {
  std::array<cpu_set_t, 8> mask{};  // room for 8192 CPUs
  if (sched_getaffinity(process, sizeof(mask), mask.data()) != 0)
    return sysconf(_SC_NPROCESSORS_ONLN);
  return CPU_COUNT_S(sizeof(mask), mask.data());
}

/// The nearest ancestor that was not itself started as a rank, as a wrapper script is.
pid_t find_launcher(const std::string& ranks_variable) {
  pid_t process = getppid();
  while (process > 1) {
    const std::string folder = "/proc/" + std::to_string(process);
    std::ifstream environment(folder + "/environ");
    bool is_rank = false;
    for (std::string entry; !is_rank && std::getline(environment, entry, '\0');) {
      is_rank = entry.starts_with(ranks_variable + "=");
    }
    std::string status;
    std::getline(std::ifstream(folder + "/stat"), status);
    // After the program's name, in brackets, come its state and its parent.
    const std::vector fields = split(std::string_view(status).substr(status.rfind(')') + 1), ' ');
    if (!is_rank || fields.size() < 3) break;
    process = static_cast<pid_t>(parse_int(fields[2]).value_or(0));
  }
  return process;
}

int64_t last_level_cache_bytes() {
  // sysconf adds up the separate L3 caches of an AMD socket; sysfs gives the one a core can use.
  for (const char* index : {"3", "2"}) {
    const std::string path = std::string("/sys/devices/system/cpu/cpu0/cache/index") + index;
    if (const std::optional<int64_t> size = read_number(path + "/size")) return *size;
  }
  return 32 * kMiB;
}

}  // namespace

CgroupLimits read_cgroup_limits(const std::string& membership, const std::string& root) {
  CgroupLimits limits;
  std::ifstream file(membership);
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string_view> fields = split(line, ':');
    if (fields.size() < 3) continue;
    const std::string mount = root + "/" + std::string(fields[1]);
    for (std::string group(fields[2]); group.starts_with('/'); group.resize(group.rfind('/'))) {
      read_group(mount + group, limits);
    }
    read_group(mount, limits);
  }
  return limits;
}

int64_t cpus_of_rank(const Settings& settings) {
  const int64_t own = read_host_resources().cpus;
  if (settings.ranks_on_host == 1) return own;
  std::optional<int64_t> shared = affinity_cpus(find_launcher(settings.ranks_variable));
  tighten(shared, settings.job_cpus);
  tighten(shared, read_cgroup_limits("/proc/self/cgroup", "/sys/fs/cgroup").cpus);
  return std::min(own, *shared / settings.ranks_on_host);
}

bool has_other_busy_threads() {
  std::error_code error;
  int busy = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", error)) {
    std::string line;
    std::getline(std::ifstream(task.path() / "stat"), line);
    // "12 (name) R ...", where the name may hold anything.
    const std::string_view state = trim(std::string_view(line).substr(line.rfind(')') + 1));
    busy += state.starts_with('R') || state.starts_with('D') ? 1 : 0;
  }
  return error || busy > 1;
}

Processor read_processor() {
  Processor processor;
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const std::string_view value = trim(std::string_view(line).substr(line.find(':') + 1));
    if (line.starts_with("model name")) processor.name = value;
    if (line.starts_with("vendor_id")) processor.vendor = value;
  }
  return processor;
}

HostResources read_host_resources() {
  CgroupLimits limits = read_cgroup_limits("/proc/self/cgroup", "/sys/fs/cgroup");
  tighten(limits.cpus, affinity_cpus());
  tighten(limits.memory_bytes, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return {.cpus = std::max<int64_t>(limits.cpus.value_or(1), 1),
          .memory_bytes = limits.memory_bytes.value_or(0),
          .last_level_cache_bytes = last_level_cache_bytes()};
}

}  // namespace restride
