#pragma once

// Makes the cuts of quantized weights fall on whole blocks, groups and words.

#include <span>

#include "checkpoint/mapping/tp_plan.h"
#include "checkpoint/quantized/weights.h"

namespace restride::checkpoint {

struct WeightCut {
  const std::string* name;
  TpSplit* split;
  /// Null for a plain tensor.
  const QuantizedWeight* quantized;
};

/// Moves the cuts to where blocks end, in all the tensors that are cut alike. Gives the cuts of the
/// quantized weights' stored tensors. What cannot be cut so is refused, with the sizes that can.
TpSplits align_to_blocks(std::span<const WeightCut> cuts, const TpRequest& request);

}  // namespace restride::checkpoint
