#pragma once

// Recognises quantized checkpoints, whose tensors cannot be cut or cast like plain ones.

#include <optional>
#include <string>

#include "checkpoint/catalog.h"
#include "checkpoint/models/config.h"

namespace restride::checkpoint {

/// The name of a tensor that shows the weights to be codes which need scales. Tools declare that in
/// many places or in none, so the tensors decide.
std::optional<std::string> find_quantized(const Catalog& catalog, const ModelConfig& config);

/// The file that says so, whatever the tensors are.
std::optional<Path> find_declared_quantization(const ModelConfig& config);

}  // namespace restride::checkpoint
