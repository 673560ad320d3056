#include "checkpoint/mapping/megatron.h"

#include <algorithm>

#include "checkpoint/models/families.h"
#include "checkpoint/models/shapes.h"
#include "checkpoint/rules/editing.h"

namespace restride::checkpoint {

bool edit_from_megatron(Catalog& catalog, const ModelConfig& config, Notes& notes) {
  if (!catalog.tensors.contains("decoder.layers.self_attention.linear_proj.weight") &&
      !catalog.tensors.contains("decoder.layers.0.self_attention.linear_proj.weight")) {
    return false;
  }
  const Json* const family = rule_family_of(config.model_type(), "megatron");
  if (family == nullptr) {
    notes.emplace_back(
        "the names are Megatron's; with the --config of a Llama, Mistral or Qwen model they become "
        "transformers'");
    return false;
  }
  const Rules rules(*family, config);
  const EditResult result = apply_edits(catalog, rules, config, /*invert=*/false);
  for (const auto& [name, tensor] : catalog.tensors) {
    const CutRule* const rule = rules.find_cut(name, &tensor.shape, Counts(config));
    if (rule != nullptr) continue;
    bad_file(config.path(), "is of a {} model, which has no place for Megatron's tensor {}",
             quote(config.model_type()), quote(name));
  }
  const auto layers = std::ranges::count_if(
      catalog.tensors, [](const auto& entry) { return entry.first.ends_with(".o_proj.weight"); });
  if (layers != config.layers() || !is_whole_model(catalog, config)) {
    bad_file(config.path(),
             "describes other layers, experts or a head than Megatron's {} layers have; name the "
             "config of this model",
             layers);
  }
  catalog.items.clear();
  catalog.left_out.clear();
  notes.emplace_back("Megatron's tensors now have transformers' names and shapes");
  note_tensors(notes, "left out (the trainer's other state)", result.dropped);
  return true;
}

}  // namespace restride::checkpoint
