#pragma once

#include "backends/cuda/backend.h"
#include "core/settings.h"
#include "fake_driver.h"
#include "host_compiler.h"
#include "runtime/runtime.h"

namespace restride::test {

inline Device cuda_device(int index) { return {DeviceType::kCuda, index}; }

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

/// While it lives, the cuda devices are those of a backend with these options.
class CudaDevices {
 public:
  explicit CudaDevices(cuda::BackendOptions options)
      : CudaDevices(cuda::make_backend(std::move(options))) {}
  explicit CudaDevices(std::unique_ptr<Backend> backend)
      : runtime(std::make_shared<Runtime>(DeviceType::kCuda, std::move(backend))) {
    if (const std::shared_ptr<Runtime> started = Runtime::find_started(DeviceType::kCuda))
      started->close();
    runtime->install();
  }
  ~CudaDevices() { runtime->close(); }
  CudaDevices(const CudaDevices&) = delete;
  CudaDevices& operator=(const CudaDevices&) = delete;

  std::shared_ptr<Runtime> runtime;
};

}  // namespace restride::test
