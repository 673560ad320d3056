#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <deque>

#include "backends/cpu/host_allocator.h"
#include "backends/cpu/options.h"
#include "backends/cpu/program.h"
#include "backends/cpu/tasks.h"
#include "core/system/host.h"
#include "core/system/settings.h"

namespace restride::cpu {
namespace {

/// A launch has finished when it returns, so every point in the queue is already past.
class PastEvent final : public runtime::NativeEvent {
 public:
  bool query() override { return true; }
  void synchronize() override {}
  double milliseconds_to(const runtime::NativeEvent& end) const override {
    return std::chrono::duration<double, std::milli>(static_cast<const PastEvent&>(end).time_ -
                                                     time_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

class ImmediateQueue final : public runtime::Queue {
 public:
  explicit ImmediateQueue(const Options& options) : options_(options) {}

  void launch(const runtime::Launch& launch) override {
    static_cast<const CpuProgram&>(*launch.compiled->program).run(launch.addresses);
  }
  void call(StreamFunction function, const LaunchOptions& options) override {
    function(options.reads, options.writes);
  }
  void run(const tasks::Task& task, const LaunchOptions& /*accesses*/) override {
    run_task(task, options_);
  }
  std::shared_ptr<runtime::NativeEvent> record(bool /*timed*/) override {
    return std::make_shared<PastEvent>();
  }
  void wait(const runtime::NativeEvent& /*event*/) override {}

 private:
  const Options& options_;
};

class CpuBackend final : public runtime::Backend {
 public:
  explicit CpuBackend(const Options& options)
      : options_(options),
        allocator_(std::make_shared<HostAllocator>(settings().cached_memory_bytes.value_or(std::min(
            read_host_resources().memory_bytes / 8 / settings().ranks_on_host, 8192 * kMiB)))) {}

  int device_count() const override { return 1; }
  std::string describe() const override {
    std::string targets;
    for (const Kernels& kernels : supported_kernels()) targets += " " + kernels.name;
    return fmt::format("{} (supported:{})", options_.kernels->name, targets);
  }
  DeviceProperties properties(int /*device*/) const override {
    const Processor processor = read_processor();
    return {.name = processor.name,
            .vendor = processor.vendor,
            .version = options_.kernels->name,
            .driver_version = RESTRIDE_VERSION,
            .total_memory = read_host_resources().memory_bytes};
  }
  bool can_access_peer(int /*device*/, int /*peer*/) const override { return false; }

  std::shared_ptr<runtime::Storage> allocate(int /*device*/, int64_t size_bytes) override {
    return allocator_->allocate(size_bytes);
  }
  void empty_cache() override { allocator_->empty_cache(); }
  std::unique_ptr<const runtime::Program> compile(const plan::Plan& plan) override {
    return std::make_unique<CpuProgram>(plan, options_);
  }
  runtime::Queue& make_queue(const runtime::QueueSpec& /*spec*/) override {
    return queues_.emplace_back(options_);
  }
  void synchronize(int /*device*/) override {}
  const runtime::WeightKernels* weight_kernels() const override {
    return options_.kernels->weights.decode != nullptr ? &options_.kernels->weights : nullptr;
  }

 private:
  Options options_;
  std::shared_ptr<HostAllocator> allocator_;
  std::deque<ImmediateQueue> queues_;
};

}  // namespace

Options Options::for_this_host() {
  Options options{.kernels = &find_kernels(settings().simd)};
  // A server's huge cache is shared with other tenants, and no faster than bypassing it.
  options.non_temporal_bytes =
      std::clamp(read_host_resources().last_level_cache_bytes * 3 / 8, 2 * kMiB, 16 * kMiB);
  return options;
}

std::unique_ptr<runtime::Backend> make_backend(const Options& options) {
  return std::make_unique<CpuBackend>(options);
}

std::unique_ptr<runtime::Backend> start_backend() {
  return make_backend(cpu::Options::for_this_host());
}

}  // namespace restride::cpu
