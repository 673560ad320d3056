#pragma once

// Which part of each tensor each rank holds.

#include "checkpoint/catalog.h"
#include "checkpoint/mapping/layout.h"
#include "checkpoint/rules/rules.h"

namespace restride::checkpoint {

/// How a tensor of routed experts is divided.
struct ExpertCut {
  /// In its layer.
  int64_t count = 1;
  /// Of a tensor that is one expert's. Else they are stacked along `dim`.
  std::optional<int64_t> number{};
  int dim = 0;
  /// That dimension counts through all the experts again and again, as in PEFT's lora_B.
  bool is_interleaved = false;
};

/// The pipeline stages that hold a tensor.
struct Stages {
  Interval range;
  /// The last one does too, as for tied embeddings.
  bool also_last = false;
};

/// A tensor that is absent from a map is replicated along that axis.
struct Partition {
  TargetLayout layout{};
  TpSplits splits{};
  std::map<std::string, ExpertCut> experts{};
  std::map<std::string, Stages> stages{};

  /// Nothing if the rank lacks the tensor. FSDP cuts the rows of what the others have left to it,
  /// as FSDP2 does.
  std::optional<plan::Region> region_of(const std::string& name, const Dims& shape,
                                        int64_t rank) const;
};

/// Refuses a model without experts, or with fewer than `ep`.
std::map<std::string, ExpertCut> plan_experts(const Catalog& catalog, const ModelConfig& config,
                                              const Rules& rules, int64_t ep);
/// Refuses a model with fewer than `pp` layers.
std::map<std::string, Stages> plan_stages(const Catalog& catalog, const ModelConfig& config,
                                          const Rules& rules, int64_t pp);

}  // namespace restride::checkpoint
