#pragma once

// What a model's config says of its tensors.

#include "checkpoint/catalog.h"
#include "checkpoint/models/config.h"

namespace restride::checkpoint {

/// Refuses a tensor whose shape the config contradicts. Tensors may be absent.
void check_shapes(const Catalog& catalog, const ModelConfig& config);

/// Whether the config shows that no tensor is absent: the embeddings, the last norm and the head
/// are there, and so is every layer and expert, each as complete as the others.
bool is_whole_model(const Catalog& catalog, const ModelConfig& config);

}  // namespace restride::checkpoint
