#pragma once

// What a receiver must read and compute to fill its state, whichever way the bytes then travel.

#include "checkpoint/sync/catalogs.h"
#include "checkpoint/sync/reads.h"

namespace restride::checkpoint::weight_sync {

/// A block of FP8 that lies in several parts is gathered in scratch memory first. A wave has as
/// many of those as fit there, and the first has all other tasks too.
struct Wave {
  std::vector<Task> tasks;
  /// What follows them, in order: padding, quantizing the gathered blocks, and placing those.
  std::array<Plans, 3> afterwards;
};

/// `mapped` is a mapping's catalog of `sender`, and `state` has been matched with it.
std::vector<Wave> plan_pull(const SenderCatalog& sender, const Catalog& mapped,
                            const Catalog& state, OwnStreams& streams);

/// Finds what `load` refuses: a weight that no scale can stand for, and a value beyond float16.
class RangeCheck {
 public:
  RangeCheck(const Catalog& mapped, const Catalog& state, OwnStreams& streams);

  /// After the work that fills the state.
  void enqueue(OwnStreams& streams) const;
  /// Once that is done. Throws ValueError.
  void judge() const;

 private:
  struct Watched {
    std::string name;
    bool is_scale;
    Tensor tensor;
  };
  struct OnDevice {
    std::vector<Watched> watched;
    std::optional<Tensor> largest;
  };

  std::map<std::pair<DeviceType, int>, OnDevice> by_device_;
  std::array<Plans, 2> stages_;
};

}  // namespace restride::checkpoint::weight_sync
