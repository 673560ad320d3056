#include "checkpoint/folder/component.h"

#include <algorithm>

#include "checkpoint/formats/catalog_builder.h"
#include "checkpoint/formats/safetensors_format.h"
#include "checkpoint/mapping/megatron.h"
#include "checkpoint/mapping/vllm.h"
#include "checkpoint/models/shapes.h"

namespace restride::checkpoint {
namespace {

bool is_entry(const std::string& name) {
  return name.find_first_of(std::string_view("/\0", 2)) == std::string::npos &&
         !name.starts_with('.') && stem_of(name) &&
         (parse_index_name(name) || parse_weight_name(name)->parts == 0);
}

/// The file that the config tells transformers to open, in place of the usual one.
std::optional<std::string> entry_in(const ModelConfig& config) {
  const std::string name = config.text("transformers_weights");
  return is_entry(name) ? std::optional(name) : std::nullopt;
}

std::string output_stem(const FoundWeights& weights, const ModelConfig& config, bool is_lone_file) {
  // DCP calls all its shards "model", so the files beside them tell whose they are.
  if (weights.are_shards && weights.stem == kDefaultStem) {
    if (!config.text("_class_name").empty()) return "diffusion_pytorch_model";
    const bool is_adapter =
        !config.exists() && path_exists(config.path().parent_path() / "adapter_config.json");
    return is_adapter ? "adapter_model" : kDefaultStem;
  }
  if (is_lone_file && !is_one_of(without_variant(weights.stem),
                                 {"diffusion_pytorch_model", "adapter_model",
                                  "pytorch_lora_weights", "consolidated", "open_clip_model"})) {
    return kDefaultStem;
  }
  try {
    Json(weights.stem).dump();
  } catch (const Json::type_error&) {
    bad_file(weights.entry(),
             "has a name that is not UTF-8, which an index or a shard could not record; rename it");
  }
  return weights.stem;
}

void name_output(Component& component, const FoundWeights& weights, bool is_lone_file) {
  const std::string& recorded = component.catalog.entry;
  if (!recorded.empty() && !is_entry(recorded)) {
    bad_file(component.files[0], "would be merged into {}, which is no name of a safetensors file",
             quote(recorded));
  }
  const std::string stem = output_stem(weights, *component.config, is_lone_file);
  const std::optional<std::string> given =
      component.is_main ? entry_in(*component.config) : std::nullopt;
  component.entry = to_string({stem});
  if (weights.index && !weights.are_shards && is_entry(*weights.index)) {
    component.entry = *weights.index;
  }
  if (!recorded.empty()) component.entry = recorded;
  if (given) component.entry = *given;

  const bool is_index = parse_index_name(component.entry).has_value();
  // transformers and diffusers look for both forms. Other loaders use these names too, such as
  // timm's, and their configs differ.
  const ModelConfig& config = *component.config;
  const bool looks_for_both =
      !given && is_one_of(without_variant(component.stem()), {"model", "diffusion_pytorch_model"});
  const bool is_theirs =
      !config.exists() || !config.model_type().empty() || !config.text("_class_name").empty();
  const bool was_several = recorded.empty() && weights.files.size() > 1;
  component.takes_index = is_index || (looks_for_both && (is_theirs || was_several));
  component.needs_index = is_index && !looks_for_both;
}

/// The index that was written for the merged files says how large they are.
bool index_shows_whole(const Catalog& catalog, const Path& index) {
  if (!catalog.indexed_bytes) return false;
  const int64_t bytes = catalog.size_bytes();
  // It may count the tensors in a dtype twice or four times as wide.
  if (bytes < *catalog.indexed_bytes && 2 * bytes != *catalog.indexed_bytes &&
      4 * bytes != *catalog.indexed_bytes) {
    bad_file(
        index,
        "counts {} bytes of tensors, and the shards hold {}; add the missing shards, or remove "
        "the index if it is stale",
        *catalog.indexed_bytes, bytes);
  }
  return bytes == *catalog.indexed_bytes;
}

}  // namespace

std::optional<std::string> main_stem(const std::vector<std::string>& stems,
                                     const ModelConfig& config) {
  const std::string given = stem_of(entry_in(config).value_or("")).value_or("");
  for (const std::string_view stem : {given.c_str(), kDefaultStem, "diffusion_pytorch_model"}) {
    if (std::ranges::count(stems, stem) > 0) return std::string(stem);
  }
  return stems.size() == 1 ? std::optional(stems[0]) : std::nullopt;
}

Component open_component(const FoundWeights& weights, Path folder,
                         std::shared_ptr<const ModelConfig> config,
                         const ComponentOptions& options) {
  Component component{std::move(folder), "", read_catalog(weights), weights.paths(),
                      std::move(config)};
  component.is_main = options.is_main;
  name_output(component, weights, options.is_lone_file);
  // An adapter may lie beside its base model's config, and hold embeddings with more tokens.
  const bool is_described = options.is_main && component.stem() != "adapter_model";
  // An index counts all the tensors, and a config those of the model.
  Catalog& catalog = component.catalog;
  if (catalog.has_inferred_shapes && index_shows_whole(catalog, weights.entry())) {
    component.shown_whole_by = weights.entry();
  }
  if (catalog.layout == kVllmWorkers) {
    assemble_vllm_shards(catalog, *component.config);
    edit_from_vllm(catalog, *component.config);
  }
  catalog.select(options.select);
  component.is_from_megatron = edit_from_megatron(catalog, *component.config, component.notes);
  if (is_described) check_shapes(catalog, *component.config);
  if (!catalog.has_inferred_shapes) return component;

  if (!component.shown_whole_by && is_described && is_whole_model(catalog, *component.config)) {
    component.shown_whole_by = component.config->path();
  }
  // The reader has found every tensor of an index.
  if (catalog.absent_shard && !component.shown_whole_by && !weights.index &&
      !options.assume_complete) {
    bad_file(*catalog.absent_shard,
             "is missing, and no index or config.json shows the model whole without it; if that "
             "rank had nothing to save, add --assume-complete");
  }
  return component;
}

}  // namespace restride::checkpoint
