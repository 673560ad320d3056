#include "backends/cuda/driver.h"

#include "core/system/shared_library.h"

namespace restride::cuda {

void Driver::report(Status status, std::string_view action) const {
  const char* name = nullptr;
  const char* text = nullptr;
  if (error_name(status, &name) != kSuccess || error_text(status, &text) != kSuccess) {
    fail<DeviceError>("cannot {}: CUDA error {}", action, status);
  }
  if (status == kOutOfMemory) fail<MemoryError>("cannot {}: {} ({})", action, text, name);
  fail<DeviceError>("cannot {}: {} ({})", action, text, name);
}

Driver load_driver() {
  const SharedLibrary library = [] {
    try {
      return SharedLibrary("libcuda.so.1");
    } catch (const DeviceError& error) {
      fail<DeviceError>("the NVIDIA driver is missing ({})", error.what());
    }
  }();
  Driver driver;
#define RESTRIDE_FIND(name, symbol, ...) library.find(driver.name, #symbol);
  RESTRIDE_DRIVER_FUNCTIONS(RESTRIDE_FIND)
#undef RESTRIDE_FIND
  return driver;
}

}  // namespace restride::cuda
