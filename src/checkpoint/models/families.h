#pragma once

// What restride knows of model types. The data files beside this one are compiled in.

#include <string>
#include <vector>

#include "checkpoint/models/config.h"
#include "restride/core/dtype.h"

namespace restride::checkpoint {

/// Each has "model_types", and tensor-parallel "rules" in the format of --rules.
const std::vector<Json>& rule_families();
/// Null if there is none for the model.
const Json* rule_family_of(const ModelConfig& config);

/// Parts of the names of the tensors that the model's class in transformers or diffusers keeps in
/// float32 when it is loaded as `dtype`.
std::vector<std::string> kept_in_float32(const ModelConfig& config, DType dtype);

}  // namespace restride::checkpoint
