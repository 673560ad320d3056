#pragma once

// Process-wide state.

#include <cstdint>
#include <map>
#include <string>

#include "restride/core/export.h"

namespace restride {

/// The threads that CPU work may use, the caller's included. The default is OMP_NUM_THREADS, or
/// else the cores that affinity and control groups allow, divided among the ranks on this host.
RESTRIDE_API int64_t get_num_threads();
/// From 1 to 1024.
RESTRIDE_API void set_num_threads(int64_t count);

/// The build and what it found on this machine, as text by topic.
RESTRIDE_API std::map<std::string, std::string> config();

}  // namespace restride
