#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>

#include "backends/sycl/module/queue.h"

namespace restride::xpu {
namespace {

constexpr uint32_t kIntel = 0x8086;
constexpr size_t kAlignment = 256;

/// As PyTorch numbers them: one platform's, on Level Zero if there is that, and integrated GPUs
/// only if there are no others.
std::vector<sycl::device> choose_devices(bool wants_cpu) {
  std::vector<sycl::device> all = sycl::device::get_devices(
      wants_cpu ? sycl::info::device_type::cpu : sycl::info::device_type::gpu);
  std::erase_if(all, [](const sycl::device& device) {
    return (device.is_gpu() && device.get_info<sycl::info::device::vendor_id>() != kIntel) ||
           !device.has(sycl::aspect::usm_device_allocations) ||
           !device.has(sycl::aspect::usm_host_allocations);
  });
  if (all.empty())
    throw std::runtime_error(wants_cpu ? "SYCL finds no CPU device" : "SYCL finds no Intel GPU");
  const auto merit = [](const sycl::device& device) {
    return std::pair(device.get_backend() == sycl::backend::ext_oneapi_level_zero,
                     !device.get_info<sycl::info::device::host_unified_memory>());
  };
  const sycl::device best = *std::ranges::max_element(all, {}, merit);
  std::erase_if(all, [&](const sycl::device& device) {
    return device.get_platform() != best.get_platform() || merit(device) != merit(best);
  });
  return all;
}

RootDevice describe(const sycl::device& device) {
  namespace info = sycl::info::device;
  const std::vector<sycl::device> all = sycl::device::get_devices();
  const std::vector<std::string> extensions = device.get_info<info::extensions>();
  return {
      .properties = {.name = device.get_info<info::name>(),
                     .vendor = device.get_info<info::vendor>(),
                     .version = device.get_info<info::version>(),
                     .driver_version = device.get_info<info::driver_version>(),
                     .total_memory = static_cast<int64_t>(device.get_info<info::global_mem_size>()),
                     .has_fp16 = device.has(sycl::aspect::fp16),
                     .has_fp64 = device.has(sycl::aspect::fp64),
                     .has_atomic64 = device.has(sycl::aspect::atomic64),
                     .has_bfloat16_conversions =
                         std::ranges::count(extensions, "cl_intel_bfloat16_conversions") > 0},
      .is_gpu = device.is_gpu(),
      .global_number = static_cast<int>(std::ranges::find(all, device) - all.begin()),
      .local_memory_bytes = static_cast<int64_t>(device.get_info<info::local_mem_size>())};
}

class SyclPlatform final : public Platform {
 public:
  SyclPlatform(bool wants_cpu, std::function<void(const char*)> on_error)
      : roots_(choose_devices(wants_cpu)),
        context_(roots_.front().get_platform().khr_get_default_context()),
        on_error_(std::move(on_error)) {
    for (const sycl::device& root : roots_) devices_.push_back(describe(root));
  }

  std::string name() const override {
    return context_.get_platform().get_info<sycl::info::platform::name>();
  }
  const std::vector<RootDevice>& devices() const override { return devices_; }

  bool enable_peer_access(int device, int peer) override {
    const std::scoped_lock lock(mutex_);
    const auto [known, is_new] = peers_.try_emplace({device, peer}, false);
    try {
      if (is_new && roots_[device].ext_oneapi_can_access_peer(roots_[peer])) {
        known->second = true;
        roots_[device].ext_oneapi_enable_peer_access(roots_[peer]);
      }
    } catch (const sycl::exception& error) {
      // Asking fails on OpenCL, and enabling is "invalid" if another library has done it.
      known->second = known->second && error.code() == sycl::errc::invalid;
    }
    return known->second;
  }

  void* allocate(int device, int64_t bytes) override {
    return sycl::aligned_alloc_device(kAlignment, bytes, roots_[device], context_);
  }
  void* allocate_on_host(int64_t bytes) override {
    return sycl::aligned_alloc_host(kAlignment, bytes, context_);
  }
  void free(void* memory) noexcept override {
    try {
      sycl::free(memory, context_);
    } catch (const sycl::exception& error) {
      on_error_(error.what());
    }
  }
  bool is_on_host(const void* address) const override {
    return sycl::get_pointer_type(address, context_) == sycl::usm::alloc::host;
  }

  std::unique_ptr<NativeQueue> make_queue(int device, int priority) override {
    namespace priorities = sycl::ext::oneapi::property::queue;
    const auto make = [&](auto level) {
      const sycl::device& root = roots_[device];
      const sycl::property::queue::in_order in_order;
      return sycl::queue(
          context_, root, [this](const sycl::exception_list& errors) { pass_on(errors); },
          root.has(sycl::aspect::ext_oneapi_queue_profiling_tag)
              ? sycl::property_list(in_order, level)
              : sycl::property_list(in_order, level, sycl::property::queue::enable_profiling()));
    };
    if (priority == 0) return adopt_queue(make(priorities::priority_normal()), 0);
    return adopt_queue(
        priority < 0 ? make(priorities::priority_high()) : make(priorities::priority_low()), 0);
  }

  std::unique_ptr<NativeQueue> wrap_queue(int device, uintptr_t handle) override {
    const auto& queue =
        *reinterpret_cast<const sycl::queue*>(handle);  // NOLINT(performance-no-int-to-ptr)
    if (!queue.is_in_order() || queue.get_device() != roots_[device] ||
        queue.get_context() != context_)
      return nullptr;
    return adopt_queue(queue, handle);
  }

 private:
  void pass_on(const sycl::exception_list& errors) const {
    for (const std::exception_ptr& error : errors) {
      try {
        std::rethrow_exception(error);
      } catch (const std::exception& known) {
        on_error_(known.what());
      } catch (...) {
        on_error_("an unknown exception");
      }
    }
  }

  std::vector<sycl::device> roots_;
  sycl::context context_;
  std::function<void(const char*)> on_error_;
  std::vector<RootDevice> devices_;
  std::mutex mutex_;
  std::map<std::pair<int, int>, bool> peers_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] Platform* restride_open_sycl(
    bool wants_cpu, const std::function<void(const char*)>& on_error) {
  return new SyclPlatform(wants_cpu, on_error);
}

}  // namespace restride::xpu
