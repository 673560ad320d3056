#include "backends/cuda/backend.h"

#include <algorithm>
#include <deque>

#include "backends/cpu/host_allocator.h"
#include "backends/cuda/ipc.h"
#include "backends/cuda/queue.h"
#include "core/check.h"
#include "core/system/settings.h"
#include "core/text.h"
#include "runtime/device/wiring.h"

namespace restride::cuda {
namespace {

/// The first that allows kLargeTableBytes of arguments.
constexpr int kOldestDriver = 12010;
/// The driver's names for the legacy and the per-thread default stream.
constexpr uintptr_t kLastSpecialStream = 2;

std::string version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

int version_of(const Driver& driver) {
  int version = 0;
  driver.check(driver.version(&version), "ask the NVIDIA driver for its version");
  return version;
}

class CudaBackend final : public runtime::Backend {
 public:
  explicit CudaBackend(BackendOptions options)
      : options_(std::move(options)),
        driver_(options_.driver),
        kernels_(options_.load_compiler, options_.cache_folder) {
    if (version_of(driver_) < kOldestDriver) {
      fail<DeviceError>("the NVIDIA driver is for CUDA {}; restride needs {} or later",
                        version_text(version_of(driver_)), version_text(kOldestDriver));
    }
    int count = 0;
    driver_.check(driver_.init(0), "start the NVIDIA driver");
    driver_.check(driver_.device_count(&count), "count the GPUs");
    if (count == 0) fail<DeviceError>("the NVIDIA driver finds no GPU");
    for (int i = 0; i < count; ++i) {
      tables_.emplace_back(gpus_.emplace_back(driver_, i));
      tasks_.emplace_back(gpus_.back(), kernels_);
    }
    device_count_ = options_.devices > 0 ? options_.devices : count;
    pinned_ = std::make_shared<cpu::HostAllocator>(
        gpu::kMostCachedPinnedBytes,
        cpu::HostPages{.least_bytes = 0,
                       .map = [this](int64_t bytes) { return pin(bytes); },
                       .unmap = [this](std::byte* data, int64_t) { unpin(data); }});
  }

  int device_count() const override { return device_count_; }
  int hardware_device(int device) const override { return device % static_cast<int>(gpus_.size()); }
  bool is_discrete() const override { return true; }
  void call_on(int device, FunctionRef<void()> function) override {
    const OnGpu on(gpu_of(device));
    function();
  }

  std::string describe() const override {
    std::string text;
    for (const Gpu& gpu : gpus_) {
      text += fmt::format("{} (compute capability {}.{}{}), ", gpu.name(), gpu.capability() / 10,
                          gpu.capability() % 10, gpu.is_supported() ? "" : "; 8.0 is needed");
    }
    if (device_count_ != std::ssize(gpus_)) text += fmt::format("as {} devices, ", device_count_);
    if (options_.peer_access != PeerAccess::kAll) {
      text += fmt::format("peer access {}, ", to_string(options_.peer_access));
    }
    text += fmt::format("driver {}, ", version_text(version_of(driver_)));
    try {
      return text + kernels_.compiler().name();
    } catch (const DeviceError& error) {
      return text + error.what();
    }
  }

  DeviceProperties properties(int device) const override {
    const Gpu& gpu = gpu_of(device);
    size_t bytes = 0;
    driver_.check(driver_.device_memory(&bytes, gpu.ordinal()), "describe a GPU");
    return {.name = gpu.name(),
            .vendor = "NVIDIA",
            .version = fmt::format("{}.{}", gpu.capability() / 10, gpu.capability() % 10),
            .driver_version = version_text(version_of(driver_)),
            .total_memory = static_cast<int64_t>(bytes)};
  }

  bool can_access_peer(int device, int peer) const override {
    if (!runtime::are_wired(options_.peer_access, device_count_, device, peer)) return false;
    Gpu& own = gpu_of(device);
    Gpu& other = gpu_of(peer);
    if (&own == &other) return true;
    int can = 0;
    driver_.check(driver_.can_access_peer(&can, own.ordinal(), other.ordinal()), "look for peers");
    if (can == 0) return false;
    // Enabling can fail all the same, as when a GPU has its most peers already.
    const OnGpu on(own);
    const Status status = driver_.enable_peer_access(other.context(), 0);
    return status == kSuccess || status == kPeerAccessAlreadyEnabled;
  }

  bool is_open_to(std::span<const int> devices, const runtime::Storage& storage) override {
    if (storage.is_own() || storage.size_bytes == 0) return true;
    Gpu& home = gpu_of(storage.device.index);
    return std::ranges::all_of(devices, [&](int device) {
      return &gpu_of(device) == &home ||
             home.is_open_to(hardware_device(device), storage.data, storage.size_bytes);
    });
  }

  std::optional<int> thread_device() const override {
    int ordinal = 0;
    return driver_.context_device(&ordinal) == kSuccess ? std::optional(ordinal) : std::nullopt;
  }

  void set_thread_device(int device, bool start) override {
    if (thread_device() == hardware_device(device)) return;
    Gpu& gpu = gpu_of(device);
    driver_.set_context(start ? gpu.context() : gpu.context_if_active());
  }

  std::shared_ptr<runtime::Storage> allocate(int device, int64_t size_bytes) override {
    const OnGpu on(gpu_of(device));
    void* data = nullptr;
    driver_.check(driver_.allocate(&data, size_bytes), "allocate device memory");
    // The driver finds the context from the address.
    std::shared_ptr<void> owner(data, driver_.free);
    return std::make_shared<runtime::Storage>(
        runtime::Storage{.data = static_cast<std::byte*>(data),
                         .size_bytes = size_bytes,
                         .device = {DeviceType::kCuda, device},
                         .kind = runtime::Storage::Kind::kPlain,
                         .owner = std::move(owner)});
  }

  std::shared_ptr<runtime::Storage> allocate_locked(int64_t size_bytes) override {
    return pinned_->allocate(std::max<int64_t>(size_bytes, 1));
  }

  bool is_locked(const runtime::Storage& storage) override {
    const OnGpu on(any_gpu());
    return is_mapped(storage.data) &&
           is_mapped(storage.data + std::max<int64_t>(storage.size_bytes - 1, 0));
  }

  void empty_cache() override { pinned_->empty_cache(); }

  std::unique_ptr<const runtime::Program> compile(const plan::Plan& plan) override {
    return std::make_unique<CudaProgram>(plan, options_.kernels);
  }

  runtime::Queue& make_queue(const runtime::QueueSpec& spec) override {
    // A GPU's first device shares its default stream with other libraries.
    const bool is_default =
        spec.stream_id == 0 && spec.link == 0 && hardware_device(spec.device) == spec.device;
    return add_queue(spec, is_default ? std::optional<Handle>(nullptr) : std::nullopt);
  }

  runtime::Queue* wrap_queue(const runtime::QueueSpec& spec, uintptr_t handle) override {
    auto* const stream = reinterpret_cast<Handle>(handle);  // NOLINT(performance-no-int-to-ptr)
    if (handle > kLastSpecialStream) {
      const OnGpu on(gpu_of(spec.device));
      Handle context = nullptr;
      // The driver would follow a small number, such as a stream's id, as a pointer.
      if (handle < 64 * kKiB || driver_.stream_context(stream, &context) != kSuccess ||
          context != gpu_of(spec.device).context()) {
        return nullptr;
      }
    }
    return &add_queue(spec, stream);
  }

  void synchronize(int device) override {
    const OnGpu on(gpu_of(device));
    driver_.check(driver_.synchronize_context(), "finish the GPU's work");
  }

  runtime::Interprocess* interprocess() override { return &ipc_; }

  void report_failures() override {
    failures_.report();
    for (TaskLauncher& tasks : tasks_) tasks.report();
  }

 private:
  Gpu& gpu_of(int device) const { return gpus_[hardware_device(device)]; }

  /// For host memory, which all GPUs share. Starting a GPU that this process has no other use for
  /// would take half a gigabyte from the rank that has.
  Gpu& any_gpu() {
    const auto started = std::ranges::find_if(gpus_, &Gpu::has_started);
    if (started != gpus_.end()) return *started;
    return gpus_.at(thread_device().value_or(0));
  }

  std::byte* pin(int64_t size_bytes) {
    const OnGpu on(any_gpu());
    void* data = nullptr;
    const Status status = driver_.allocate_host(&data, size_bytes, kPortableAndMapped);
    if (status == kOutOfMemory) return nullptr;
    driver_.check(status, "pin host memory");
    return static_cast<std::byte*>(data);
  }

  void unpin(std::byte* data) {
    if (!fork_.has_forked()) driver_.free_host(data);
  }

  /// Whether kernels reach this host address as it is.
  bool is_mapped(const std::byte* address) const {
    constexpr std::array kAttributes = {kMemoryTypeAttribute, kDevicePointerAttribute};
    unsigned type = 0;
    void* on_device = nullptr;
    std::array<void*, 2> values = {&type, static_cast<void*>(&on_device)};
    return driver_.pointer_attributes(2, kAttributes.data(), values.data(), address) == kSuccess &&
           type == kHostMemoryType && on_device == address;
  }

  runtime::Queue& add_queue(const runtime::QueueSpec& spec, std::optional<Handle> stream) {
    const int gpu = hardware_device(spec.device);
    const LaunchSite site{gpus_[gpu], kernels_, tables_[gpu]};
    return queues_.emplace_back(site, tasks_[gpu], failures_, stream, spec.priority);
  }

  BackendOptions options_;
  const Driver& driver_;
  ForkDetector fork_;
  mutable KernelStore kernels_;
  mutable std::deque<Gpu> gpus_;
  CudaIpc ipc_{driver_, gpus_};
  std::deque<TablePool> tables_;
  std::deque<TaskLauncher> tasks_;
  int device_count_ = 0;
  gpu::Failures failures_;
  std::deque<CudaQueue> queues_;
  std::shared_ptr<cpu::HostAllocator> pinned_;
};

}  // namespace

std::unique_ptr<runtime::Backend> make_backend(BackendOptions options) {
  return std::make_unique<CudaBackend>(std::move(options));
}

std::unique_ptr<runtime::Backend> start_backend() {
  const Driver driver = load_driver();
  return make_backend(
      {.driver = driver,
       .load_compiler = [driver] { return load_nvrtc(settings().nvrtc, version_of(driver)); },
       .cache_folder = settings().cache_folder,
       .devices = static_cast<int>(settings().cuda_devices),
       .peer_access =
           runtime::parse_wiring("RESTRIDE_CUDA_PEER_ACCESS", settings().cuda_peer_access)});
}

}  // namespace restride::cuda
