#pragma once

// What carries a schedule's transfers and native collectives between the devices of processes.

#include <span>
#include <string>

#include "runtime/device/backend.h"

namespace restride::runtime {

/// It only moves bytes on a queue; the executor orders it and keeps its memory alive. A step
/// occupies its queue until the peers have done their part. Failures are DeviceErrors.
class DeviceTransport {
 public:
  /// Contiguous uint8.
  struct Buffer {
    int peer = 0;
    Tensor bytes;
  };

  virtual ~DeviceTransport() = default;

  virtual std::string name() const = 0;
  virtual void transfer(std::string_view op, std::span<const Buffer> sends,
                        std::span<const Buffer> receives, Queue& queue) = 0;
  virtual bool has_collectives() const { return true; }
  /// `input` and `output` are the call's ranges, as contiguous uint8.
  virtual void run(std::string_view op, const plan::NativeCollective& call, const Tensor& input,
                   const Tensor& output, Queue& queue) = 0;

  // Any thread may call these two, also during the others.

  /// Throws if a step has failed since it was enqueued.
  virtual void check() = 0;
  /// Makes all steps end, whatever they have written by then.
  virtual void abort() = 0;
};

}  // namespace restride::runtime
