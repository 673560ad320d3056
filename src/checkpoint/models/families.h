#pragma once

// What restride knows of model types. The data files beside this one are compiled in.

#include <string>
#include <vector>

#include "checkpoint/models/config.h"
#include "restride/core/dtype.h"

namespace restride::checkpoint {

/// Each is a rules file with a "name", and perhaps "model_types" that it serves. One with a
/// "format" maps those to that format's tensors.
const std::vector<Json>& rule_families();
/// Null if there is none for the model type.
const Json* rule_family_of(const std::string& model_type, const Json& format = {});
/// By its name, or by a type that it serves.
const Json* rule_family_named(const std::string& name);

/// Parts of the names of the tensors that the model's class in transformers or diffusers keeps in
/// float32 when it is loaded as `dtype`.
std::vector<std::string> kept_in_float32(const ModelConfig& config, DType dtype);

}  // namespace restride::checkpoint
