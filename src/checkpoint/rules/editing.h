#pragma once

// Applies the rules that change names and shapes to a catalog.

#include <set>

#include "checkpoint/catalog.h"
#include "checkpoint/report.h"
#include "checkpoint/rules/rules.h"

namespace restride::checkpoint {

struct EditResult {
  /// Those that were transposed or interleaved, so that their names no longer say how to cut them.
  std::set<std::string> rearranged;
  std::vector<std::string> dropped;
  /// What each rule did.
  Notes notes;
};

/// In the rules' order, or with `invert` their inverses in the opposite one. A quantized weight's
/// scales go with it.
EditResult apply_edits(Catalog& catalog, const Rules& rules, const ModelConfig& config,
                       bool invert);

}  // namespace restride::checkpoint
