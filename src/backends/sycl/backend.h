#pragma once

// How to start the XPU backend.

#include "backends/gpu/options.h"
#include "backends/sycl/platform.h"
#include "restride/runtime/simulate.h"
#include "runtime/device/backend.h"

namespace restride::xpu {

struct BackendOptions {
  std::function<OpenPlatform> open;
  /// The OpenCL CPU device, instead of GPUs.
  bool wants_cpu = false;
  /// Device i is root device `i % roots`, with streams and memory of its own. 0 means one for each.
  int devices = 0;
  /// It can only take away from what the hardware has.
  PeerAccess peer_access = PeerAccess::kAll;
  /// By default, those that suit the device.
  std::optional<gpu::Options> kernels{};

  /// From the settings, with the module at `path`. Throws DeviceError if it does not load.
  static BackendOptions load(const std::string& path);
};

/// Throws DeviceError, saying what is missing.
std::unique_ptr<runtime::Backend> make_backend(const BackendOptions& options);
/// With the options for this machine.
std::unique_ptr<runtime::Backend> start_backend();

}  // namespace restride::xpu
