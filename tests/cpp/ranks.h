#pragma once

// Groups whose ranks are threads, with stand-ins for the network and for NCCL.

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "comm/communicator.h"

namespace restride::test {

struct Site {
  std::string name;
  /// Each rank's host.
  std::vector<int> hosts;
  bool has_fabric = false;
  GroupTuning tuning = tiny_tuning();
  Seconds timeout{60};

  /// A few hundred bytes take many steps.
  static GroupTuning tiny_tuning();
};

/// What all ranks together gave the stand-ins.
struct Carried {
  std::atomic<int64_t> network_bytes{0};
  std::atomic<int64_t> native_calls{0};
  std::atomic<int64_t> fabric_messages{0};
  /// Where the latest of those messages or calls read.
  std::atomic<const void*> fabric_source{nullptr};
};

/// An exception in a rank fails the test.
void run_ranks(const Site& cluster, const std::function<void(const Group&)>& body,
               Carried* traffic = nullptr);

}  // namespace restride::test
