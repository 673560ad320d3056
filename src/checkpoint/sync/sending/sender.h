#pragma once

// One rank of a WeightSender.

#include "checkpoint/live/live_state.h"
#include "checkpoint/sync/sending/server.h"

namespace restride::checkpoint::weight_sync {

/// All ranks of the group make the same calls.
class Sender {
 public:
  /// `config` is the text of the model's config.json, or empty.
  Sender(FunctionRef<LiveState()> collect, Venue venue, int64_t receivers,
         const std::string& config, const std::optional<Group>& group);
  ~Sender() { close(); }
  Sender(const Sender&) = delete;
  Sender& operator=(const Sender&) = delete;

  Delivery send(Seconds timeout, Refresh refresh);
  void close();

 private:
  void update(std::optional<LiveState> state);
  /// The same on all ranks.
  std::vector<std::string> await_receivers(Seconds timeout);
  Delivery deliver(std::span<const std::string> ids, Seconds timeout);
  /// Marks the end of the trainer's work so far. Gives the handles of the events that other
  /// processes must wait for, or null if they must ask.
  Json record_events(Offer& offer);

  ForkDetector fork_;
  std::mutex mutex_;
  Coordinator ranks_;
  int64_t receivers_;
  /// A receiver that finds this text at its address may read our memory.
  std::string probe_;
  int64_t version_ = 0;
  Json parts_;
  std::shared_ptr<const Holdings> holdings_;
  std::vector<std::unique_ptr<runtime::InterprocessEvent>> shared_events_;
  std::shared_ptr<Server> server_;
};

}  // namespace restride::checkpoint::weight_sync
