#pragma once

// The streams that a group keeps for itself.

#include <map>
#include <mutex>

#include "runtime/device/runtime.h"

namespace restride::distributed {

/// One for each device, made on first use. Thread-safe.
class GroupStreams {
 public:
  Stream on(Device device) {
    const std::shared_ptr<runtime::Runtime> runtime = runtime::Runtime::of(device);
    const std::scoped_lock lock(mutex_);
    const std::pair key(runtime->id(), device.index);
    if (const auto found = streams_.find(key); found != streams_.end()) return found->second;
    std::erase_if(streams_,
                  [](const auto& entry) { return !entry.second.state()->runtime.is_usable(); });
    return streams_.emplace(key, runtime->dedicated_stream(device.index)).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<uint64_t, int>, Stream> streams_;
};

}  // namespace restride::distributed
