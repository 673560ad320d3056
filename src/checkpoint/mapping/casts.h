#pragma once

// What `--dtype` does to each tensor.

#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/models/config.h"

namespace restride::checkpoint {

/// The new dtype of each tensor that gets one.
using Casts = std::map<std::string, DType>;

/// Casts the floating tensors, but narrows no counter, and nothing that the model's class keeps in
/// float32. The names of those are added to `kept`. Codes, scales and constants stay too.
Casts plan_casts(const Catalog& source, const ModelConfig& config, DType dtype,
                 std::vector<std::string>& kept);

/// Whether a finite value can become infinite.
bool can_overflow(DType from, DType to);
/// For floats of 16 bits or more.
bool has_infinity(std::span<const std::byte> elements, DType dtype);
/// Throws if the cast makes a finite one of these elements infinite.
void refuse_overflow(const std::string& tensor, std::span<const std::byte> elements, DType from,
                     DType to);

}  // namespace restride::checkpoint
