#pragma once

// Where a sender's parts lie in its memory, and the version that it has on offer.

#include <shared_mutex>

#include "checkpoint/live/live_state.h"
#include "checkpoint/sync/conversation.h"
#include "restride/runtime/stream.h"
#include "runtime/device/interprocess.h"

namespace restride::checkpoint::weight_sync {

/// Null unless processes can share that device's memory.
runtime::Interprocess* interprocess_of(Device device);

/// Gives the state anew, or nothing if its tensors are where they were.
using Refresh = FunctionRef<std::optional<LiveState>()>;

/// False where that cannot be told cheaply.
bool is_known_idle(const Stream& stream);

/// A process's own tensors, and the streams on which it works with them.
class LocalParts {
 public:
  explicit LocalParts(std::vector<Tensor> given);

  bool are_at(std::span<const Tensor> others) const;
  /// The calling thread's, of each device and framework.
  std::vector<Stream> current_streams() const;

  std::vector<Tensor> tensors;

 private:
  std::vector<Tensor> stream_owners_;
};

/// Immutable. Parts that have moved make a new generation.
class Holdings {
 public:
  /// What a receiver maps at once: an allocation, or pages side by side.
  struct Run {
    Device device;
    std::vector<runtime::Allocation> allocations;
  };

  Holdings(LocalParts given, int64_t number);

  /// The driver may have put other memory at the same addresses.
  bool are_allocated() const;
  /// The body of "places". Addresses are only for this host.
  Json describe(bool is_local) const;

  const LocalParts parts;
  const int64_t generation;
  std::vector<Run> runs;

 private:
  /// By part, or -1.
  std::vector<int64_t> run_of_;
};

/// One call of `send`.
class Offer {
 public:
  /// Receivers in this process can find the result by its `name`.
  static std::shared_ptr<Offer> make(int64_t version, std::shared_ptr<const Holdings> holdings);
  static std::shared_ptr<Offer> find(const std::string& name);

  /// The trainer may write once `close` returns, so whoever reads its parts in this process, or
  /// vouches for a read, holds the result meanwhile. Throws PeerLostError if that is too late.
  std::shared_lock<std::shared_mutex> hold();
  void close();
  /// Waits for the work that the trainer had enqueued.
  void settle();
  /// For a fault of the trainer's own that a receiver's thread has met. `send` throws it.
  void note_fault(std::exception_ptr fault);
  void throw_fault();

  int64_t version = 0;
  std::string name;
  std::shared_ptr<const Holdings> holdings;
  std::vector<std::shared_ptr<runtime::NativeEvent>> events;

 private:
  std::shared_mutex mutex_;
  bool is_open_ = true;
  std::mutex fault_mutex_;
  std::exception_ptr fault_;
};

}  // namespace restride::checkpoint::weight_sync
