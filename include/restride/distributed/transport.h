#pragma once

// The interface through which a group uses an outside engine, such as MPI, between hosts.

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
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

  /// The engine's own all-reduce, among some of the ranks.
  class Summer {
   public:
    virtual ~Summer() = default;
    /// In place, and with the same bits on all of them. It does not block. `values` is contiguous
    /// float32, float64, int32 or int64 on the CPU.
    virtual std::unique_ptr<Request> sum(const Tensor& values) = 0;
  };

  virtual ~Transport() = default;

  virtual std::string name() const = 0;
  virtual int64_t rank() const = 0;
  virtual int64_t size() const = 0;

  /// Neither blocks. Buffers are contiguous uint8 on the CPU, of 1 byte to 2 MiB. Messages with one
  /// sender, receiver and tag arrive in order, and may be shorter than the buffer that takes them.
  virtual std::unique_ptr<Request> send(const Tensor& buffer, int64_t peer, int64_t tag) = 0;
  virtual std::unique_ptr<Request> recv(const Tensor& buffer, int64_t peer, int64_t tag) = 0;

  // The rest is optional.

  /// If not, restride calls it only on threads that the program has called restride on.
  virtual bool allows_background_threads() const { return true; }
  virtual bool has_sums() const { return false; }
  /// All of `ranks` call it, with one `id` that is theirs alone. It may block until they have.
  virtual std::unique_ptr<Summer> make_summer(std::span<const int64_t> /*ranks*/, uint64_t /*id*/) {
    return nullptr;
  }
};

}  // namespace restride
