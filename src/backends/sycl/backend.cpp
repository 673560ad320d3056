#include "backends/sycl/backend.h"

#include <filesystem>

#include "backends/sycl/program.h"
#include "backends/sycl/queue.h"
#include "core/system/fork.h"
#include "core/system/settings.h"
#include "core/system/shared_library.h"
#include "runtime/device/wiring.h"

namespace restride::xpu {
namespace {

gpu::Options options_for(const RootDevice& device) {
  gpu::Options options;
  // An image is padded, and two work-groups should fit.
  options.tile_bytes = std::min(options.tile_bytes, device.local_memory_bytes * 3 / 8);
  if (!device.is_gpu) options.line_elements = 1024;
  return options;
}

class SyclBackend final : public runtime::Backend {
 public:
  explicit SyclBackend(const BackendOptions& options)
      : peer_access_(options.peer_access),
        platform_(open(options)),
        roots_(platform_->devices()),
        device_count_(options.devices > 0 ? options.devices : static_cast<int>(roots_.size())),
        kernels_(options.kernels.value_or(options_for(roots_.front()))),
        pinned_(std::make_shared<cpu::HostAllocator>(
            gpu::kMostCachedPinnedBytes,
            cpu::HostPages{
                .least_bytes = 0,
                .map =
                    [platform = platform_](int64_t bytes) {
                      return static_cast<std::byte*>(attempt(
                          "pin host memory", [&] { return platform->allocate_on_host(bytes); }));
                    },
                .unmap = [release = releaser()](std::byte* data, int64_t) { release(data); }})) {}

  int device_count() const override { return device_count_; }
  int hardware_device(int device) const override {
    return device % static_cast<int>(roots_.size());
  }
  int exchange_number(int device) const override { return root_of(device).global_number; }
  bool is_discrete() const override { return true; }
  DeviceProperties properties(int device) const override { return root_of(device).properties; }
  bool has_fp64(int device) const override { return root_of(device).properties.has_fp64; }

  std::string describe() const override {
    std::string text;
    for (const RootDevice& root : roots_) {
      text +=
          fmt::format("{} ({}), ", root.properties.name, root.is_gpu ? "GPU" : "the CPU device");
    }
    if (device_count_ != std::ssize(roots_)) text += fmt::format("as {} devices, ", device_count_);
    if (peer_access_ != PeerAccess::kAll)
      text += fmt::format("peer access {}, ", to_string(peer_access_));
    return text + fmt::format(
                      "{}, driver {}; restride is tested on the OpenCL CPU device only, and on no "
                      "Intel GPU",
                      platform_->name(), roots_.front().properties.driver_version);
  }

  bool can_access_peer(int device, int peer) const override {
    if (!runtime::are_wired(peer_access_, device_count_, device, peer)) return false;
    return hardware_device(device) == hardware_device(peer) ||
           platform_->enable_peer_access(hardware_device(device), hardware_device(peer));
  }

  /// SYCL cannot say who reaches another library's virtual memory, so that stays with its root.
  bool is_open_to(std::span<const int> devices, const runtime::Storage& storage) override {
    return storage.is_own() || std::ranges::all_of(devices, [&](int device) {
             return hardware_device(device) == hardware_device(storage.device.index);
           });
  }

  std::shared_ptr<runtime::Storage> allocate(int device, int64_t size_bytes) override {
    void* const data = attempt("allocate device memory", [&] {
      return platform_->allocate(hardware_device(device), size_bytes);
    });
    if (data == nullptr)
      fail<MemoryError>("cannot allocate {} bytes of device memory: out of memory", size_bytes);
    return std::make_shared<runtime::Storage>(
        runtime::Storage{.data = static_cast<std::byte*>(data),
                         .size_bytes = size_bytes,
                         .device = {DeviceType::kXpu, device},
                         .kind = runtime::Storage::Kind::kPlain,
                         .owner = std::shared_ptr<void>(data, releaser())});
  }
  std::shared_ptr<runtime::Storage> allocate_locked(int64_t size_bytes) override {
    return pinned_->allocate(std::max<int64_t>(size_bytes, 1));
  }
  bool is_locked(const runtime::Storage& storage) override {
    return attempt("ask about host memory", [&] {
      return platform_->is_on_host(storage.data) &&
             platform_->is_on_host(storage.data + std::max<int64_t>(storage.size_bytes - 1, 0));
    });
  }
  void empty_cache() override { pinned_->empty_cache(); }

  std::unique_ptr<const runtime::Program> compile(const plan::Plan& plan) override {
    return std::make_unique<SyclProgram>(plan, kernels_);
  }

  runtime::Queue& make_queue(const runtime::QueueSpec& spec) override {
    return add_queue(spec, nullptr);
  }
  runtime::Queue* wrap_queue(const runtime::QueueSpec& spec, uintptr_t handle) override {
    // A small number, such as a stream's id, would be followed as a pointer.
    if (handle < 64 * kKiB || handle % alignof(void*) != 0) return nullptr;
    auto outside = attempt("use the queue", [&] {
      return platform_->wrap_queue(hardware_device(spec.device), handle);
    });
    return outside ? &add_queue(spec, std::move(outside)) : nullptr;
  }

  void synchronize(int device) override {
    for (SyclQueue* const queue : all_queues()) {
      if (queue->root() == hardware_device(device)) queue->finish();
    }
  }
  void report_failures() override {
    failures_->report();
    for (SyclQueue* const queue : all_queues()) queue->report_findings();
  }

 private:
  std::shared_ptr<Platform> open(const BackendOptions& options) const {
    try {
      return std::shared_ptr<Platform>(
          options.open(options.wants_cpu, [failures = failures_](const char* error) {
            failures->add(fmt::format("work on the device failed: {}", escape(error)));
          }));
    } catch (const std::exception& error) {
      fail<DeviceError>(
          "{}{}", escape(error.what()),
          options.wants_cpu ? "" : "; RESTRIDE_XPU_TYPE=cpu takes its CPU device instead");
    }
  }

  const RootDevice& root_of(int device) const { return roots_[hardware_device(device)]; }

  std::function<void(void*)> releaser() const {
    return [platform = platform_, fork = ForkDetector()](void* memory) {
      if (!fork.has_forked()) platform->free(memory);
    };
  }

  runtime::Queue& add_queue(const runtime::QueueSpec& spec, std::unique_ptr<NativeQueue> outside) {
    const std::scoped_lock lock(mutex_);
    return queues_.emplace_back(
        QueueHome{*platform_, *pinned_, *failures_, hardware_device(spec.device)}, spec,
        std::move(outside));
  }

  std::vector<SyclQueue*> all_queues() {
    const std::scoped_lock lock(mutex_);
    std::vector<SyclQueue*> all;
    all.reserve(queues_.size());
    for (SyclQueue& queue : queues_) all.push_back(&queue);
    return all;
  }

  PeerAccess peer_access_;
  std::shared_ptr<gpu::Failures> failures_ = std::make_shared<gpu::Failures>();
  std::shared_ptr<Platform> platform_;
  const std::vector<RootDevice>& roots_;
  int device_count_;
  gpu::Options kernels_;
  std::shared_ptr<cpu::HostAllocator> pinned_;
  std::mutex mutex_;
  std::deque<SyclQueue> queues_;
};

}  // namespace

BackendOptions BackendOptions::load(const std::string& path) {
  if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
    fail<DeviceError>("restride was built without its SYCL module; `make install-xpu` adds it");
  }
  OpenPlatform* open = nullptr;
  SharedLibrary(path).find(open, kOpenPlatformName);
  const Settings& chosen = settings();
  return {.open = open,
          .wants_cpu = chosen.xpu_is_cpu,
          .devices = static_cast<int>(chosen.xpu_devices),
          .peer_access = runtime::parse_wiring("RESTRIDE_XPU_PEER_ACCESS", chosen.xpu_peer_access)};
}

std::unique_ptr<runtime::Backend> make_backend(const BackendOptions& options) {
  auto backend = std::make_unique<SyclBackend>(options);
  gpu::HostCall::abandon_at_exit();
  return backend;
}

std::unique_ptr<runtime::Backend> start_backend() {
  // The module lies beside the file that holds this code.
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&start_backend), &own);
  const std::filesystem::path path = own.dli_fname != nullptr ? own.dli_fname : "";
  return make_backend(
      BackendOptions::load(path.parent_path() / "librestride-sycl-" RESTRIDE_VERSION ".so"));
}

}  // namespace restride::xpu
