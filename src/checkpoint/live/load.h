#pragma once

// Fills live tensors from a checkpoint.

#include "checkpoint/live/matching.h"
#include "checkpoint/open_checkpoint.h"

namespace restride::checkpoint {

/// Reads only the state's own boxes, and casts or dequantizes them. Names, shapes and dtypes are
/// checked before anything is written. It returns once the tensors hold their values.
void load(OpenCheckpoint& source, LiveState state, const RankOfLayout& where,
          const ProgressFn& progress);

}  // namespace restride::checkpoint
