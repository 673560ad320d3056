#pragma once

// How to start the CUDA backend.

#include "backends/cuda/compiling/kernel_store.h"
#include "backends/gpu/options.h"
#include "restride/runtime/simulate.h"
#include "runtime/device/backend.h"

namespace restride::cuda {

struct BackendOptions {
  Driver driver;
  KernelStore::LoadCompiler load_compiler;
  std::filesystem::path cache_folder{};
  /// Device i is GPU `i % GPUs`, with streams and memory of its own. 0 means one for each GPU.
  int devices = 0;
  /// It can only take away from what the hardware has.
  PeerAccess peer_access = PeerAccess::kAll;
  gpu::Options kernels{};
};

/// Throws DeviceError, saying what is missing.
std::unique_ptr<runtime::Backend> make_backend(BackendOptions options);
/// With the options for this machine.
std::unique_ptr<runtime::Backend> start_backend();

}  // namespace restride::cuda
