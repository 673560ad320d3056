#pragma once

#include "comm/collective.h"
#include "restride/comm/group.h"

namespace restride {

// Each gives the new result, or else the first output, or no_result().

/// In the caller's turn.
Tensor collect_now(Communicator& communicator, const Collective& call);
/// The same for a scatter or an all_to_all whose ranks must first learn their pieces' shapes.
/// `device` is where a new result of a scatter goes; by default, the kind that the root's is on.
Tensor collect_after_preface(Communicator& communicator, const Collective& call,
                             std::optional<Device> device = std::nullopt);

using Collector = std::function<Tensor(Communicator& communicator, const Collective& call)>;

/// Copies what `call` points to, and runs it in the background.
Work start(const std::shared_ptr<Communicator>& communicator, const Collective& call,
           Collector collector = collect_now);

}  // namespace restride
