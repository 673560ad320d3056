#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/function_ref.h"

namespace restride {

/// Everything restride reads from the environment. docs/api.md lists the variables.
struct Settings {
  /// OMP_NUM_THREADS.
  std::optional<int64_t> num_threads;
  /// From the launcher: LOCAL_WORLD_SIZE, OMPI_COMM_WORLD_LOCAL_SIZE or MPI_LOCALNRANKS.
  int64_t ranks_on_host = 1;
  /// RESTRIDE_SIMD: a Highway target name, or empty for the best one.
  std::string simd;
  /// RESTRIDE_CACHED_MEMORY: the most freed host memory that is kept for reuse.
  std::optional<int64_t> cached_memory_bytes;
  /// RESTRIDE_CACHE_DIR, or a folder in XDG_CACHE_HOME or HOME, for compiled kernels. May be empty.
  std::string cache_folder;
  /// RESTRIDE_NVRTC: the library's path, or empty to look for it.
  std::string nvrtc;
  /// CUDA_HOME or CUDA_PATH.
  std::string cuda_home = "/usr/local/cuda";
  /// RESTRIDE_CUDA_DEVICES: how many devices to map onto the GPUs, or 0 for one each.
  int64_t cuda_devices = 0;
  /// RESTRIDE_CUDA_PEER_ACCESS: the name of a PeerAccess, or empty.
  std::string cuda_peer_access;
};

Settings parse_settings(FunctionRef<const char*(const char*)> lookup);

/// The process's settings, read on first use.
const Settings& settings();

}  // namespace restride
