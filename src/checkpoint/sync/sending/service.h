#pragma once

// What a rank of a sender does at the request of one receiver, while a version is on offer.

#include "checkpoint/sync/carrier.h"
#include "checkpoint/sync/holdings.h"

namespace restride::checkpoint::weight_sync {

class Service {
 public:
  Service(Conversation& talk, const Venue& venue) : talk_(talk), venue_(venue) {}

  void answer(const Message& request, Offer& offer);

 private:
  struct Chunk {
    Tensor slot;
    /// The slot, or a buffer on the parts' device.
    Tensor packed;
    Plans packing;
  };

  void export_runs(const Message& request, const Holdings& holdings);
  void plan_chunks(const Message& request, const Holdings& holdings);
  void send_chunks(const Message& request, Offer& offer);

  Conversation& talk_;
  const Venue& venue_;
  OwnStreams streams_;
  std::optional<Carrier> carrier_;
  SlotAccess access_;
  std::vector<Chunk> chunks_;
  int64_t generation_ = 0;
};

}  // namespace restride::checkpoint::weight_sync
