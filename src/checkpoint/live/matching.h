#pragma once

// Matches the tensors that a process wants filled with those of a source.

#include "checkpoint/formats/registry.h"
#include "checkpoint/live/live_state.h"
#include "checkpoint/mapping/mapping.h"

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

/// Refuses what is wrong whatever the source is.
MappingOptions mapping_options(std::string_view op, const RankOfLayout& where);

/// Gives the state's tensors the names, shapes and regions that they have in the mapping's catalog.
/// Throws a ValueError that lists all which do not fit.
void match_state(LiveState& state, const Mapping& mapping, const ModelConfig& config, int64_t rank,
                 const Path& source);

}  // namespace restride::checkpoint
