#include <fmt/core.h>

#include <algorithm>

#include "backends/cpu/host_allocator.h"
#include "backends/cpu/options.h"
#include "backends/cpu/program.h"
#include "core/host.h"
#include "core/settings.h"

namespace restride {
namespace cpu {
namespace {

/// A launch has finished when it returns, so every point in the stream is already past.
class ImmediateStream final : public Stream {
 public:
  void launch(const Program& program, std::span<std::byte* const> addresses) override {
    static_cast<const CpuProgram&>(program).run(addresses);
  }
  std::unique_ptr<Event> record() override { return std::make_unique<PastEvent>(); }
  void synchronize() override {}

 private:
  struct PastEvent final : Event {
    bool query() override { return true; }
    void synchronize() override {}
  };
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Options& options)
      : options_(options),
        allocator_(std::make_shared<HostAllocator>(settings().cached_memory_bytes.value_or(std::min(
            read_host_resources().memory_bytes / 8 / settings().ranks_on_host, 8192 * kMiB)))) {
    std::string targets;
    for (const Kernels& kernels : supported_kernels()) targets += " " + kernels.name;
    capabilities_ = {
        .device_count = 1,
        .asynchronous = false,
        .description = fmt::format("{} (supported:{})", options.kernels->name, targets)};
  }

  const Capabilities& capabilities() const override { return capabilities_; }
  std::shared_ptr<Storage> allocate(int /*device_index*/, int64_t size_bytes) override {
    return allocator_->allocate(size_bytes);
  }
  void empty_cache() override { allocator_->empty_cache(); }
  std::unique_ptr<const Program> compile(const Plan& plan) override {
    return std::make_unique<CpuProgram>(plan, options_);
  }
  Stream& current_stream(int /*device_index*/) override { return stream_; }

 private:
  Options options_;
  std::shared_ptr<HostAllocator> allocator_;
  Capabilities capabilities_;
  ImmediateStream stream_;
};

}  // namespace

Options Options::for_this_host() {
  Options options{.kernels = &find_kernels(settings().simd)};
  // A server's huge cache is shared with other tenants, and no faster than streaming.
  options.streaming_bytes =
      std::clamp(read_host_resources().last_level_cache_bytes * 3 / 8, 2 * kMiB, 16 * kMiB);
  return options;
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  return std::make_unique<CpuBackend>(options);
}

}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend() {
  return cpu::make_backend(cpu::Options::for_this_host());
}

}  // namespace restride
