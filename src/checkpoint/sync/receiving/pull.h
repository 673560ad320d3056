#pragma once

// A pull plan bound to the places of the sender's parts. Each task takes the shortest way that it
// can: a move from mapped memory, a read of the other process's memory, or a carrier.

#include "checkpoint/sync/receiving/pull_plan.h"
#include "checkpoint/sync/receiving/source.h"

namespace restride::checkpoint::weight_sync {

class Pull {
 public:
  /// While a version is on offer. The arguments outlive it.
  Pull(std::span<const Wave> waves, const SenderCatalog& sender, std::span<Source> sources,
       const Venue& venue, OwnStreams& streams);

  /// `first_source` staggers the receivers. It calls `before_writing` once, before it changes the
  /// state. The caller waits for the streams.
  void run(size_t first_source, FunctionRef<void()> before_writing);
  /// "CUDA IPC, Gloo".
  std::string transports() const;

 private:
  struct Chunk {
    Tensor slot;
    /// The slot, or a buffer on the device of its results.
    Tensor packed;
    Plans unpacking;
  };
  struct RemoteCopy {
    const Source* source = nullptr;
    Tensor to;
    Tensor from;
  };
  struct BoundWave {
    Plans moves;
    std::vector<RemoteCopy> copies;
    /// By source.
    std::vector<std::vector<Chunk>> chunks;
  };
  /// By wave.
  using Carried = std::vector<std::vector<const Task*>>;

  void route(size_t rank, const Carried& carried, const Venue& venue);
  void take_chunk(Source& source, const Chunk& chunk);

  std::span<const Wave> waves_;
  std::span<Source> sources_;
  OwnStreams& streams_;
  std::vector<BoundWave> bound_;
  /// By source.
  std::vector<bool> is_mapped_;
  std::vector<bool> is_carried_;
  int64_t total_bytes_ = 0;
  std::set<std::string> transports_;
};

}  // namespace restride::checkpoint::weight_sync
