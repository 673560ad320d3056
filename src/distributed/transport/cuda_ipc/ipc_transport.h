#pragma once

// DeviceTransports for the GPUs of one host that NCCL refuses, as it does ranks that share one. A
// sender copies into an *outbox*, which its peers have mapped, and they copy out of that. A send
// lasts until they have.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "distributed/transport/peers.h"
#include "runtime/exec/device_transport.h"

namespace restride::distributed {

/// All ranks call it, and are on one host. Their streams wait for each other. It has no native
/// collectives. `share` gives every rank's text. Null, on all ranks, if any cannot take part.
std::shared_ptr<runtime::DeviceTransport> connect_ipc_group(
    Peers& peers, Device device, FunctionRef<std::vector<std::string>(const std::string&)> share);

/// Waits for the other end of a channel, and gives its text and its answer.
using ChannelSwap = std::function<std::pair<std::string, bool>(bool yes, const std::string& text)>;

/// For one direction between two ranks. Here it is the calling thread that waits: messages come in
/// any order, and a waiting stream holds up others that share its queue in the hardware.
std::shared_ptr<runtime::DeviceTransport> connect_ipc_channel(Device device, bool is_send,
                                                              const ChannelSwap& swap);

}  // namespace restride::distributed
