#pragma once

// The byte channel under messages: a ring in shared memory, or a Transport between hosts.

#include <memory>

#include "distributed/transport/peers.h"

namespace restride::distributed {

/// Carries fragments of messages to and from one peer, in order. Nothing here blocks.
class Pipe {
 public:
  virtual ~Pipe() = default;

  virtual int64_t fragment_bytes() const = 0;
  /// Room for the next fragment, or null for now.
  virtual std::byte* reserve() = 0;
  virtual void commit(int64_t size_bytes) = 0;
  /// Whether all that was committed would still arrive if this process ended.
  virtual bool is_flushed() = 0;
  /// The next fragment that came, or null for now.
  virtual const std::byte* peek() = 0;
  virtual void release() = 0;
};

std::unique_ptr<Pipe> make_pipe(Peers& peers, int peer);

/// Wakes the threads of a member that wait for their pipes.
void ring_doorbell(Segment::Member& member);

}  // namespace restride::distributed
