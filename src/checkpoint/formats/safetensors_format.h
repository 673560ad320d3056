#pragma once

// Checkpoints in safetensors files: whole tensors, DCP's shards, or our own.

#include "restride/checkpoint/format.h"

namespace restride::checkpoint {

/// The layout of vLLM's files as they are read. Only the config can say how they fit together, so
/// each worker's tensors are listed apart, as "stage/rank/name".
inline constexpr const char* kVllmWorkers = "vLLM's workers";

/// It takes any file that is named, and checks that a set's files come from one run.
std::shared_ptr<const Format> make_safetensors_format();

}  // namespace restride::checkpoint
