#pragma once

#include <utility>
#include <vector>

#include "restride/runtime/stream.h"

namespace restride {

class Runtime;

/// Pinned stand-ins for the device tensors of a function that runs on the host. Those that share
/// memory with a written one still do.
struct HostCopies {
  HostCopies(Runtime& runtime, const LaunchOptions& options);

  LaunchOptions on_host;
  /// Each is (to, from): the copies before the function, and after it.
  std::vector<std::pair<Tensor, Tensor>> before;
  std::vector<std::pair<Tensor, Tensor>> after;
};

}  // namespace restride
