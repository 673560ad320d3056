#pragma once

#include "backends/cuda/backend.h"
#include "backends/sycl/backend.h"
#include "core/system/settings.h"
#include "fake_driver.h"
#include "host_compiler.h"
#include "layers.h"
#include "runtime/device/runtime.h"

namespace restride::test {

inline Device cuda_device(int index) { return {DeviceType::kCuda, index}; }
inline Device xpu_device(int index) { return {DeviceType::kXpu, index}; }

/// For a FakeDriver that exists.
inline cuda::BackendOptions emulated_cuda() {
  return {FakeDriver::functions(), [] { return std::make_unique<HostCompiler>(); }};
}

/// Throws DeviceError on a machine without a driver.
inline cuda::BackendOptions real_cuda() {
  const cuda::Driver driver = cuda::load_driver();
  int version = 0;
  driver.version(&version);
  return {driver, [version] { return cuda::load_nvrtc(settings().nvrtc, version); },
          settings().cache_folder};
}

/// Throws DeviceError if the module has not been built.
inline xpu::BackendOptions real_xpu() { return xpu::BackendOptions::load(SYCL_MODULE); }

/// While it lives, the devices of one type are those of a backend with these options.
class GpuDevices {
 public:
  explicit GpuDevices(cuda::BackendOptions options)
      : GpuDevices(cuda::make_backend(std::move(options))) {}
  explicit GpuDevices(const xpu::BackendOptions& options)
      : GpuDevices(xpu::make_backend(options), DeviceType::kXpu) {}
  explicit GpuDevices(std::unique_ptr<Backend> backend, DeviceType type = DeviceType::kCuda)
      : runtime(std::make_shared<Runtime>(type, std::move(backend))) {
    if (const std::shared_ptr<Runtime> started = Runtime::find_started(type)) started->close();
    runtime->install();
  }
  ~GpuDevices() {
    // The runtime's memory goes with it, and SYCL's free does not wait as CUDA's does.
    for (int i = 0; runtime->type() == DeviceType::kXpu && i < runtime->backend().device_count();
         ++i) {
      runtime->backend().synchronize(i);
    }
    runtime->close();
  }
  GpuDevices(const GpuDevices&) = delete;
  GpuDevices& operator=(const GpuDevices&) = delete;

  std::shared_ptr<Runtime> runtime;
};

}  // namespace restride::test
