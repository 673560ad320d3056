#pragma once

// Checkpoints in safetensors files: whole tensors, DCP's shards, or our own.

#include "restride/checkpoint/format.h"

namespace restride::checkpoint {

/// It takes any file that is named, and checks that a set's files come from one run.
std::shared_ptr<const Format> make_safetensors_format();

}  // namespace restride::checkpoint
