#pragma once

// How a receiver finds each rank of a sender, and how the two show that they belong together.

#include <functional>
#include <list>

#include "checkpoint/coordinator.h"
#include "checkpoint/sync/conversation.h"
#include "checkpoint/sync/sockets.h"
#include "core/system/fork.h"

namespace restride::checkpoint::weight_sync {

/// Where the two sides meet. A front end supplies the functions: a path needs none of them.
struct Venue {
  /// Bytes to and from the other end, during `connect`.
  struct Wire {
    std::function<void(const std::string&)> write;
    std::function<std::string()> read;
  };

  /// A path, or for messages "host:port".
  std::string address;
  /// Numeric. Empty for a path.
  std::string host{};
  /// What only a holder of the token can compute from a text. Null without a token.
  std::function<std::string(const std::string&)> sign{};
  /// These two keep the list of the ranks' ports at host:port.
  std::function<void(const std::string&)> publish{};
  std::function<std::optional<std::string>()> look_up{};
  /// A transport between two ranks, which uses the interface with that address.
  std::function<std::shared_ptr<Transport>(int64_t rank, const std::string& own_host, const Wire&)>
      connect{};
  /// Without it, ranks on this host are treated as those on others are.
  bool takes_shortcuts = true;
};

/// One rank's sockets. All ranks make it together.
class Listeners {
 public:
  Listeners(const Venue& venue, Coordinator& ranks, bool spans_hosts);

  /// None if nobody has come within a moment.
  Descriptor accept();
  /// Frees the address. `accept` may be under way.
  void close();
  /// Gives the receiver's id. Throws for a stranger, who has then learnt nothing.
  std::string admit(Conversation& talk) const;

 private:
  void publish_ports(Coordinator& ranks);

  const Venue& venue_;
  int64_t rank_;
  int64_t size_;
  /// Tells this sender from one that had the address before.
  std::string job_;
  /// Removes the socket's file when it goes.
  std::shared_ptr<void> file_;
  std::list<distributed::PrivateSocket> sockets_;
};

/// One for each rank of the sender, in order. None if it is not there.
std::vector<std::shared_ptr<Conversation>> join_sender(const Venue& venue, const std::string& id,
                                                       Seconds patience);

}  // namespace restride::checkpoint::weight_sync
