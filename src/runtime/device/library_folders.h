#pragma once

// Where pip has put libraries such as NVRTC and NCCL.

#include <string>
#include <vector>

#include "core/system/process_wide.h"

namespace restride::runtime {

/// Folders of Python packages, in which backends look for the libraries that they load on first
/// use. A front end fills this before it calls anything else.
inline std::vector<std::string>& library_folders() {
  return process_wide([] { return std::vector<std::string>(); });
}

}  // namespace restride::runtime
