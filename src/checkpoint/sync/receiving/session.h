#pragma once

// A receiver's connection to one run of a sender, with what it has planned and mapped.

#include "checkpoint/live/matching.h"
#include "checkpoint/sync/receiving/pull.h"

namespace restride::checkpoint::weight_sync {

/// What a receiver wants of any sender.
struct Wish {
  LiveState state;
  RankOfLayout where{};
  std::string select{};
  /// Without one, the sender's is used.
  std::shared_ptr<const ModelConfig> config{};
};

class Session {
 public:
  /// Takes the catalogs, and refuses a state that does not fit them.
  Session(std::vector<std::shared_ptr<Conversation>> talks, const Wish& wish, const Venue& venue,
          uint64_t spread);

  /// Gives whether a version is on offer, which must then be taken.
  bool await_offer(std::optional<Seconds> timeout, Seconds patience);
  /// Gives the version, once the state has all of it. `is_mixed` is true while it may have a part.
  int64_t take(bool& is_mixed);
  std::string transports() const { return pull_ ? pull_->transports() : ""; }

 private:
  void plan(const Wish& wish, std::span<const Message> catalogs);
  void tell_failure(const std::exception& error);

  const Venue& venue_;
  uint64_t spread_;
  OwnStreams streams_;
  std::vector<Source> sources_;
  SenderCatalog sender_;
  std::vector<Wave> waves_;
  std::optional<RangeCheck> range_check_;
  std::optional<Pull> pull_;
};

}  // namespace restride::checkpoint::weight_sync
