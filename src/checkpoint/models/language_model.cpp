#include "checkpoint/models/language_model.h"

#include "checkpoint/models/tensor_name.h"

namespace restride::checkpoint {

bool is_in_tower(const std::string& name) {
  return matches_any(name, {"*vision*", "*visual*", "*audio*", "*image*", "*projector*"});
}

LanguageModel::LanguageModel(const Catalog& catalog, const ModelConfig& config)
    : is_multimodal_(config.is_multimodal()) {
  if (!is_multimodal_) return;
  constexpr std::string_view kEmbeddings = "embed_tokens.weight";
  for (const auto& [stored, tensor] : catalog.tensors) {
    if (!stored.ends_with(kEmbeddings) || !layer_of(stored).empty() || is_in_tower(stored))
      continue;
    const std::string parameter = TensorName(stored).parameter;
    const std::string_view name = without_prefixes(parameter);
    layers_ = std::string(name.substr(0, name.size() - kEmbeddings.size())) + "layers.";
    return;
  }
}

bool LanguageModel::excludes(const std::string& name) const {
  if (!is_multimodal_) return false;
  if (is_in_tower(name)) return true;
  const std::string parameter = TensorName(name).parameter;
  return layers_ && !layer_of(parameter).empty() &&
         !without_prefixes(parameter).starts_with(*layers_) && !parameter.starts_with("mtp.");
}

}  // namespace restride::checkpoint
