#pragma once

// Chooses the built-in tensor-parallel rules for a model.

#include "checkpoint/mapping/tp_plan.h"

namespace restride::checkpoint {

/// The family that lists the model's type, or else one that it fits exactly. Null if there is none.
const Json* choose_family(const TpRequest& request);

/// The error offers those rules that are right for the part of the model that they know.
[[noreturn]] void refuse_unknown_model(const TpRequest& request);

}  // namespace restride::checkpoint
