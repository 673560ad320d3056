#pragma once

// Runs one collective of a group, now or asynchronously.

#include "distributed/collective.h"
#include "restride/distributed/group.h"

namespace restride::distributed {

// The result is the new tensor, or else the first output, or no_result().

/// On a device it is enqueued on the tensors' stream.
Tensor collect_now(Communicator& communicator, const Collective& call);
/// Copies what `call` points to. On a device it is enqueued on the group's own stream, and else it
/// runs in the background.
Work start(Communicator& communicator, const Collective& call);

}  // namespace restride::distributed
