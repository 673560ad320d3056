#pragma once

// Tells a multimodal model's language model from its towers and projectors.

#include "checkpoint/catalog.h"
#include "checkpoint/models/config.h"

namespace restride::checkpoint {

/// By its name alone: whether a tensor is of a vision or an audio tower.
bool is_in_tower(const std::string& name);

class LanguageModel {
 public:
  LanguageModel(const Catalog& catalog, const ModelConfig& config);

  /// Never, unless the config is a multimodal model's.
  bool excludes(const std::string& name) const;

 private:
  bool is_multimodal_;
  /// What its layers' names start with, if its embeddings show that.
  std::optional<std::string> layers_;
};

}  // namespace restride::checkpoint
