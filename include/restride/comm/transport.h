#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "restride/runtime/tensor.h"

namespace restride {

/// An engine that carries bytes between ranks on different hosts. Any thread may call it.
class Transport {
 public:
  /// A message under way. It may be dropped unfinished, and must then keep its buffer alive.
  class Request {
   public:
    virtual ~Request() = default;
    /// Whether it finished in that time, which may be zero. Throws PeerLostError if it never will.
    virtual bool wait(std::chrono::duration<double> timeout) = 0;
  };

  virtual ~Transport() = default;

  virtual std::string name() const = 0;
  virtual int64_t rank() const = 0;
  virtual int64_t size() const = 0;

  /// Neither blocks. Buffers are contiguous uint8 on the CPU, of 1 byte to 2 MiB. Messages with one
  /// sender, receiver and tag arrive in order, and may be shorter than the buffer that takes them.
  virtual std::unique_ptr<Request> send(const Tensor& buffer, int64_t peer, int64_t tag) = 0;
  virtual std::unique_ptr<Request> recv(const Tensor& buffer, int64_t peer, int64_t tag) = 0;
};

}  // namespace restride
