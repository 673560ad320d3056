#pragma once

// The environment, parsed once.

#include <cstdint>
#include <optional>
#include <string>

#include "core/function_ref.h"

namespace restride {

/// Everything restride reads from the environment. docs/reference/api.md lists the variables.
struct Settings {
  /// OMP_NUM_THREADS.
  std::optional<int64_t> num_threads;
  /// From the launcher: LOCAL_WORLD_SIZE and its like.
  int64_t ranks_on_host = 1;
  /// The variable that said so, if any.
  std::string ranks_variable;
  /// SLURM_CPUS_ON_NODE: those that the job's ranks on this host have among them.
  std::optional<int64_t> job_cpus;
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
  /// The same two for RESTRIDE_XPU_..., and whether RESTRIDE_XPU_TYPE is "cpu" rather than "gpu".
  int64_t xpu_devices = 0;
  std::string xpu_peer_access;
  bool xpu_is_cpu = false;
  /// RESTRIDE_MPI and RESTRIDE_NCCL: those libraries' paths, or empty to look for them.
  std::string mpi;
  std::string nccl;
  /// RESTRIDE_SINGLE_COPY=0 keeps ranks from reading each other's tensors.
  bool single_copy = true;
};

/// What a launcher has told this process. docs/reference/collectives.md lists the variables.
struct LaunchedJob {
  enum class Launcher : uint8_t { kNone, kTorchrun, kOpenMpi, kMpich, kSlurm };

  Launcher launcher = Launcher::kNone;
  int64_t rank = 0;
  int64_t size = 1;
  /// The same on all its ranks, and different from that of any other job on the host.
  std::string name;
  /// Nothing where the launcher does not say.
  std::optional<bool> spans_hosts;
};

LaunchedJob parse_launched_job(FunctionRef<const char*(const char*)> lookup);

Settings parse_settings(FunctionRef<const char*(const char*)> lookup);

/// The process's settings, read on first use.
const Settings& settings();

}  // namespace restride
