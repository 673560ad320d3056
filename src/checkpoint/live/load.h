#pragma once

// Fills live tensors from a checkpoint.

#include "checkpoint/live/live_state.h"
#include "checkpoint/open_checkpoint.h"

namespace restride::checkpoint {

/// Which part of their tensors the plain ones are, as `reshard` would write them.
struct RankOfLayout {
  std::string layout = "full";
  int64_t rank = 0;
  std::optional<Path> rules{};
  bool invert = false;
  std::string format = kSafetensors;
  std::optional<std::string> quantize{};
};

/// Reads only the state's own boxes, and casts or dequantizes them. Names, shapes and dtypes are
/// checked before anything is written. It returns once the tensors hold their values.
void load(OpenCheckpoint& source, LiveState state, const RankOfLayout& where,
          const ProgressFn& progress);

}  // namespace restride::checkpoint
