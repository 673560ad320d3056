#pragma once

// A pull plan bound to the places of the sender's parts. Each task takes the shortest way that it
// can: a move from mapped memory, a read of the other process's memory, or a carrier.

#include "checkpoint/sync/receiving/chunks.h"
#include "checkpoint/sync/receiving/pull_plan.h"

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
  /// Reads of the senders' memory.
  struct RemoteCopies {
    struct Copy {
      const Source* source = nullptr;
      Tensor to;
      Tensor from;
    };

    void add(const Task& task, const Source& source, const Dims& part_shape);
    void run() const;

    std::vector<Copy> copies;
  };
  struct Chunk {
    size_t wave = 0;
    Tensor slot;
    /// The slot, or a buffer on the device of its results.
    Tensor packed;
    Plans unpacking;
    /// All of it, if the receiver could do without the sender's packing. The rest is planned when
    /// it first does.
    std::vector<Bundle> readable;
    RemoteCopies reading{};
    Plans converting{};
  };
  /// The sender packs from the front. A receiver that would have to wait for that takes the last
  /// chunk itself, so that both sides' cores cast and quantize.
  struct Route {
    std::vector<Chunk> chunks;
    int64_t next = 0;
    int64_t end = 0;
  };
  struct BoundWave {
    Plans moves;
    RemoteCopies remote;
  };
  /// By wave.
  using Carried = std::vector<std::vector<const Task*>>;

  void route(size_t rank, const Carried& carried, const Venue& venue);
  void take_chunk(Source& source, Route& route);
  void read_chunk(const Source& source, Chunk& chunk);

  std::span<const Wave> waves_;
  const SenderCatalog& sender_;
  std::span<Source> sources_;
  OwnStreams& streams_;
  std::vector<BoundWave> bound_;
  /// By source.
  std::vector<bool> is_mapped_;
  std::vector<Route> routes_;
  int64_t total_bytes_ = 0;
  /// For a chunk's values before they are converted.
  int64_t scratch_bytes_ = 0;
  std::optional<Tensor> scratch_;
  std::set<std::string> transports_;
};

}  // namespace restride::checkpoint::weight_sync
