#pragma once

// From a kernel's source to its loaded function.

#include <functional>
#include <map>
#include <mutex>

#include "backends/cuda/compiling/compiler.h"
#include "backends/cuda/compiling/disk_cache.h"
#include "backends/cuda/gpu.h"

namespace restride::cuda {

/// Finds a kernel in memory, or on disk, or compiles it. Kernels stay loaded, because graphs may
/// use them. Thread-safe.
class KernelStore {
 public:
  using LoadCompiler = std::function<std::unique_ptr<Compiler>()>;

  KernelStore(LoadCompiler load_compiler, std::filesystem::path cache_folder)
      : load_compiler_(std::move(load_compiler)), disk_(std::move(cache_folder)) {}

  /// Loads it on first use, or throws DeviceError.
  const Compiler& compiler();
  /// The context is current.
  Handle function(Gpu& gpu, const std::string& source, const char* name);

 private:
  struct Entry {
    std::mutex mutex;
    Handle function = nullptr;
  };

  Handle load(Gpu& gpu, const std::string& source, const char* name);

  LoadCompiler load_compiler_;
  DiskCache disk_;
  std::mutex mutex_;
  std::unique_ptr<Compiler> compiler_;
  std::map<std::pair<int, std::string>, Entry> entries_;
};

}  // namespace restride::cuda
