#pragma once

// The sockets at which a sender listens: files on this host, and ports of one interface.

#include <string>

#include "checkpoint/stores/file.h"
#include "core/system/descriptor.h"
#include "restride/distributed/group.h"

namespace restride::checkpoint::weight_sync {

/// Open to this user alone. It replaces the socket of a sender that has ended, and nothing else.
Descriptor listen_at_path(const Path& path);
/// None if nobody listens. Refuses another user's.
Descriptor connect_to_path(const Path& path);

struct Endpoint {
  /// Numeric.
  std::string host;
  int64_t port = 0;
};

/// On a free port of the interface that `host` is, or through which it is reached.
Descriptor listen_towards(const std::string& host);
/// None if nobody answers in that time.
Descriptor connect_to(const Endpoint& endpoint, Seconds most);
Endpoint own_end_of(const Descriptor& socket);

/// None if nobody is waiting, or another user of this host.
Descriptor accept_from(const Descriptor& listener);

}  // namespace restride::checkpoint::weight_sync
