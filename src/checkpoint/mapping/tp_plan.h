#pragma once

// Applies tensor-parallel rules to a whole model. Optimizer state, LoRA factors and scales are cut
// as their weight is. A layer that would be cut only in part is refused.

#include <functional>

#include "checkpoint/catalog.h"
#include "checkpoint/report.h"
#include "checkpoint/rules/rules.h"

namespace restride::checkpoint {

struct TpRequest {
  /// How much of a layer the rules must explain.
  enum class Coverage : uint8_t {
    kBlocks,      // each attention or MLP that they cut in: the user's may leave some whole
    kLayers,      // all matrices: nobody has chosen these rules for this model
    kOffered,     // blocks, with their vectors: the model is one that we do not know
    kEverything,  // all tensors of the layers
  };

  const Catalog& catalog;
  const ModelConfig& config;
  int64_t tp = 1;
  Coverage coverage = Coverage::kLayers;
  /// All ranks must get the same shapes.
  bool is_even = false;
  /// Routed experts stay whole.
  bool skips_experts = false;
  /// Those that no built-in rule may cut.
  std::set<std::string> rearranged{};
};

struct TpPlan {
  TpSplits splits{};
  /// The tensors that each rule serves.
  std::map<const CutRule*, std::vector<std::string>> served{};
};

TpPlan plan_splits(const TpRequest& request, const Rules& rules);

}  // namespace restride::checkpoint
