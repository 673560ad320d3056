#pragma once

// Sends and receives in stream order. A transport matches the messages of a pair in order and has
// no tags, and a send occupies its stream. So each direction and tag of a pair has a *channel*,
// with a transport and a stream of its own. Only a notice, with the shape and dtype, goes through
// the mailbox, which matches it as it does any message.

#include <map>
#include <mutex>

#include "distributed/group_streams.h"
#include "distributed/messages.h"
#include "distributed/transport/mailbox.h"
#include "distributed/work.h"

namespace restride::distributed {

/// The mailbox's context for collectives on simulated devices. Channels have those above it.
inline constexpr int64_t kSimulatedContext = 1;

/// Thread-safe.
class Channels {
 public:
  /// To each peer. A program with more tags than this sends the others through the host.
  static constexpr int kMostChannels = 8;

  explicit Channels(Communicator& communicator) : communicator_(communicator) {}

  /// Before the first message, on all ranks: those between simulated devices follow NCCL's rules
  /// to the letter. They have one tag, a send lasts until its receive has begun, and a receive is
  /// enqueued at once, so both ends must be on devices.
  void follow_nccl() { follows_nccl_ = true; }

  /// Null if the message goes through the mailbox.
  std::shared_ptr<PendingCall> send(const MessageCall& call, bool is_async);
  /// Null unless it is certain, before the notice comes, that the channel's next message is this
  /// one.
  std::shared_ptr<PendingCall> receive_at_once(const MessageCall& call);
  /// Under the mailbox's lock, for a receive that has got a notice. `work` holds `out`.
  std::shared_ptr<PendingCall> receive_after(const Posting& notice, const Tensor& out,
                                             const std::shared_ptr<runtime::AsyncWork>& work);

 private:
  class Channel;
  using Key = std::tuple<bool, int, int64_t>;  // sends, peer, tag

  std::shared_ptr<Channel> find(const Key& key);
  std::shared_ptr<Channel> open(const Key& key, Notice notice);

  Communicator& communicator_;
  bool follows_nccl_ = false;
  std::atomic<bool> has_any_{false};
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Channel>> channels_;
  std::map<int, int> num_sending_;  // by peer
  /// For the copies of what asynchronous sends carry.
  GroupStreams copy_streams_;
};

}  // namespace restride::distributed
