#pragma once

// The hooks through which a checker follows memory and the host's accesses. What runs on its
// queues it sees there.

#include "runtime/device/backend.h"

namespace restride::runtime {

class Observer {
 public:
  /// A part of `segment` becomes a tensor of `stream`, until the result is released.
  virtual std::shared_ptr<void> lease(const Storage& segment, std::span<std::byte> block,
                                      Queue& stream) = 0;
  /// The allocator has seen `event` pass, and may reuse the block.
  virtual void observe_reuse(std::span<std::byte> block, const NativeEvent& event) = 0;
  /// Pinned memory has been allocated.
  virtual void observe_pinned(std::span<std::byte> bytes) = 0;
  /// The host is about to run this, or to read and write these.
  virtual void observe_host(const Launch& launch) = 0;
  virtual void observe_host(const LaunchOptions& accesses) = 0;

 protected:
  ~Observer() = default;
};

}  // namespace restride::runtime
