#pragma once

// Sends and receives: through the mailbox, or on a device's channel.

#include "restride/distributed/group.h"

namespace restride::distributed {

/// One rank's arguments to a send or a receive, not yet validated.
struct MessageCall {
  std::string_view op() const { return is_send ? "send" : "recv"; }

  bool is_send = false;
  const Tensor& tensor;
  /// None for a receive from any rank.
  std::optional<int64_t> peer;
  int64_t tag = 0;
  /// A receive takes any shape with as many elements.
  bool takes_any_shape = false;
};

void pass_now(Communicator& communicator, const MessageCall& call);
Work start(Communicator& communicator, const MessageCall& call);

}  // namespace restride::distributed
