#pragma once

#include "restride/comm/group.h"

namespace restride {

/// One rank's arguments to a send or a receive, not yet validated.
struct Message {
  bool is_send = false;
  const Tensor& tensor;
  /// None for a receive from any rank.
  std::optional<int64_t> peer;
  int64_t tag = 0;
  /// A receive takes any shape with as many elements.
  bool takes_any_shape = false;
};

/// Gives the peer.
int64_t pass_now(Communicator& communicator, const Message& message);
Work start(const std::shared_ptr<Communicator>& communicator, const Message& message);

}  // namespace restride
