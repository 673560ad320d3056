#pragma once

// Lets `Stream::launch` give a GPU's tensors to a host function.

#include <utility>
#include <vector>

#include "restride/runtime/stream.h"

namespace restride::runtime {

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

}  // namespace restride::runtime
