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
};

Settings parse_settings(FunctionRef<const char*(const char*)> lookup);

/// The process's settings, read on first use.
const Settings& settings();

}  // namespace restride
