#pragma once

// The hooks through which a checker follows memory, the host's accesses and the ranks. What runs on
// its queues it sees there.

#include "runtime/device/backend.h"

namespace restride::runtime {

class Observer {
 public:
  /// A part of `segment` becomes a tensor of `stream`, until the result is released.
  virtual std::shared_ptr<void> lease(const Storage& segment, std::span<std::byte> block,
                                      Queue& stream) = 0;
  /// Whether another stream has used the block, and `stream` has not waited for that.
  virtual bool is_in_use_elsewhere(std::span<std::byte> block, Queue& stream) = 0;
  /// The allocator has seen `event` pass, and may reuse the block.
  virtual void observe_reuse(std::span<std::byte> block, const NativeEvent& event) = 0;
  /// Pinned memory has been allocated.
  virtual void observe_pinned(std::span<std::byte> bytes) = 0;
  /// The host is about to run this, or to read and write these.
  virtual void observe_host(const Launch& launch) = 0;
  virtual void observe_host(const LaunchOptions& accesses) = 0;

  /// The process has joined a group. Its rank in the largest one names it in reports.
  virtual void observe_rank(int rank, int size) = 0;
  /// Ranks disagree, or wait for each other. The program is about to get `report` as an error.
  virtual void observe_conflict(const std::string& report) = 0;
  /// How many commands have run. Nothing while one is running that does not wait for peers.
  virtual std::optional<int64_t> progress() = 0;

 protected:
  ~Observer() = default;
};

}  // namespace restride::runtime
