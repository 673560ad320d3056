#include "restride/runtime/process.h"

#include <algorithm>
#include <atomic>

#include "core/check.h"
#include "core/system/host.h"
#include "core/system/settings.h"
#include "runtime/device/runtime.h"

namespace restride {
namespace {

constexpr int64_t kMaxThreads = 1024;

std::atomic<int64_t> num_threads{0};

}  // namespace

int64_t get_num_threads() {
  if (num_threads.load(std::memory_order_relaxed) == 0) {
    const int64_t count = settings().num_threads.value_or(cpus_of_rank(settings()));
    int64_t unset = 0;
    num_threads.compare_exchange_strong(unset, std::clamp<int64_t>(count, 1, kMaxThreads));
  }
  return num_threads.load(std::memory_order_relaxed);
}

void set_num_threads(int64_t count) {
  RESTRIDE_CHECK(1 <= count && count <= kMaxThreads, "set_num_threads: {} is outside [1, {}]",
                 count, kMaxThreads);
  num_threads = count;
}

std::map<std::string, std::string> config() {
  std::map<std::string, std::string> topics = {
      {"version", RESTRIDE_VERSION},
      {"compiler", RESTRIDE_COMPILER},
      {"threads", std::to_string(get_num_threads())},
      {"transports", "shared memory; MPI, Gloo and NCCL load when a group needs them"},
  };
  for (const runtime::BackendEntry& entry : runtime::backend_table()) {
    const DeviceType type = entry.type;
    const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::find(type);
    topics.emplace(to_string(type),
                   runtime ? runtime->backend().describe()
                           : fmt::format("unavailable: {}", runtime::why_absent(type)));
  }
  return topics;
}

}  // namespace restride
