#pragma once

// A WeightReceiver: it finds its sender again and again, and never takes a part for the whole.

#include <condition_variable>

#include "checkpoint/sync/receiving/session.h"

namespace restride::checkpoint::weight_sync {

class Receiver {
 public:
  /// It meets nobody yet. It is closed when the result goes.
  static std::shared_ptr<Receiver> open(LiveState state, Venue venue, RankOfLayout where,
                                        const SourceOptions& source);
  Receiver(Wish wish, Venue venue);

  int64_t receive(std::optional<Seconds> timeout, Refresh refresh);
  /// Of the latest version.
  std::string transports();
  void close();

 private:
  void adopt(LiveState state);
  /// Nothing if the sender is not there, or was lost before the state was touched.
  std::optional<int64_t> attempt(std::optional<Seconds> left, Seconds patience);
  void end_session();
  /// A thread's. During a call it beats. Between calls it lets go of a sender that has ended, whose
  /// GPU memory our mappings would keep from its next run.
  void attend();

  ForkDetector fork_;
  Venue venue_;
  /// A call holds it.
  std::mutex busy_;
  Wish wish_;
  std::optional<LocalParts> parts_;
  std::unique_ptr<Session> session_;
  bool is_mixed_ = false;

  std::mutex mutex_;  // for the rest
  std::condition_variable closing_;
  std::vector<std::shared_ptr<Conversation>> talks_;
  std::string transports_;
  bool is_closed_ = false;
};

}  // namespace restride::checkpoint::weight_sync
