#pragma once

// vLLM's `sharded_state`: each worker's own state dict, with nothing to say which part it is.

#include "checkpoint/mapping/partition.h"
#include "checkpoint/rules/editing.h"

namespace restride::checkpoint {

/// Refuses a model type that has none.
const Json& vllm_family(const ModelConfig& config);

/// From transformers' names to those of vLLM's whole model.
EditResult edit_for_vllm(Catalog& catalog, const Rules& rules, const ModelConfig& config);

/// Takes the workers' tensors as the safetensors format lists them, and leaves vLLM's whole model.
void assemble_vllm_shards(Catalog& catalog, const ModelConfig& config);
/// Takes that, and leaves transformers' names and shapes.
void edit_from_vllm(Catalog& catalog, const ModelConfig& config);

}  // namespace restride::checkpoint
