#pragma once

// NCCL's rules for simulated devices. A step reads and writes its buffers as work on its stream,
// where the checker sees it, and occupies that stream until the peers have done their part. The
// bytes travel as the group's messages.

#include <memory>

#include "distributed/transport/mailbox.h"
#include "runtime/exec/device_transport.h"

namespace restride::distributed {

/// `context` keeps its messages apart from all others. `owner` keeps the mailbox alive, and is held
/// while a step is pending. On the CPU's queue a step is done on return. With `waits_for_receives`
/// on both sides, a send lasts until its receive has begun.
std::shared_ptr<runtime::DeviceTransport> make_sim_transport(Mailbox& mailbox, int64_t context,
                                                             std::weak_ptr<void> owner,
                                                             bool waits_for_receives = false);

}  // namespace restride::distributed
