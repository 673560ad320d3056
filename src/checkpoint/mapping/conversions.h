#pragma once

// Decides what becomes of each component of a model: its mapping, its casts and its files' names.

#include "checkpoint/folder/model_folder.h"
#include "checkpoint/mapping/mapping.h"
#include "checkpoint/mapping/target.h"
#include "restride/checkpoint/reshard.h"

namespace restride::checkpoint {

struct Conversion {
  const Component& source;
  Mapping mapping;
  Casts casts{};
  TargetNames names{};

  const Catalog& catalog() const { return mapping.catalog(); }
  const TargetLayout& layout() const { return mapping.partition.layout; }
};

/// One for each component. `num_writers` processes will each want files of their own.
std::vector<Conversion> plan_conversions(const ModelFolder& model, const ReshardOptions& options,
                                         int64_t num_writers, std::vector<std::string>& notes);

}  // namespace restride::checkpoint
