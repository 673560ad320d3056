#pragma once

// Groups whose ranks are threads, with a stand-in for the network.

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "distributed/communicator.h"
#include "layers.h"

namespace restride::test {

struct Site {
  std::string name;
  /// Each rank's host.
  std::vector<int> hosts;
  /// The tensors are on simulated devices, one for each rank.
  bool has_devices = false;
  GroupTuning tuning = tiny_tuning();
  Seconds timeout{60};
  /// What the network offers.
  bool has_sums = false;
  bool has_threads = true;

  /// A few hundred bytes take many steps.
  static GroupTuning tiny_tuning();
};

/// What all ranks together gave the network.
struct Carried {
  std::atomic<int64_t> network_bytes{0};
  std::atomic<int64_t> network_messages{0};
  std::atomic<int64_t> native_sums{0};
};

/// An exception in a rank fails the test.
void run_ranks(const Site& cluster, const std::function<void(const Group&)>& body,
               Carried* traffic = nullptr);

}  // namespace restride::test
