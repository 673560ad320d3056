#pragma once

// The formats that have been registered, and how a catalog is made from what they say.

#include "checkpoint/catalog.h"

namespace restride::checkpoint {

inline constexpr const char* kSafetensors = "safetensors";

/// A set of weights in a registered format.
struct FoundWeights {
  std::shared_ptr<const Format> format;
  Path folder;
  WeightSet set;
};

std::optional<FoundWeights> find_weights(const Path& folder,
                                         const std::optional<std::string>& named = std::nullopt);

/// Checks that the pieces lie within their tensors and cover them. Any fault is one line.
Catalog read_catalog(const FoundWeights& found);

/// Null for safetensors. Refuses a format that is unknown, or is only read.
std::unique_ptr<ChunkWriter> writer_of(const std::string& format);

}  // namespace restride::checkpoint
