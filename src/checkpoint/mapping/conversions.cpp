#include "checkpoint/mapping/conversions.h"

#include "checkpoint/mapping/family_choice.h"
#include "checkpoint/report.h"

namespace restride::checkpoint {
namespace {

/// transformers loads shards by the names of its state dict, in which a tied head has its own.
std::string find_tied_embeddings(const Catalog& catalog, const ModelConfig& config) {
  const bool has_head = matches_any(member(config.json(), "architectures").dump(),
                                    {"*ForCausalLM*", "*ForConditionalGeneration*", "*LMHead*"});
  if (!has_head || config.ties_embeddings() == false || catalog.tensors.contains(kHeadName)) {
    return "";
  }
  for (const char* name :
       {"model.embed_tokens.weight", "model.language_model.embed_tokens.weight"}) {
    if (catalog.tensors.contains(name)) return name;
  }
  return "";
}

class ConversionPlanner {
 public:
  ConversionPlanner(const ModelFolder& model, const ReshardOptions& options, int64_t num_writers,
                    Notes& notes)
      : model_(model),
        options_(options),
        layout_(parse_target_layout(options.to, is_vllm(options.format))),
        num_writers_(num_writers),
        notes_(notes) {}

  std::vector<Conversion> plan_all() {
    std::vector<Conversion> conversions;
    conversions.reserve(model_.components.size());
    for (const Component& component : model_.components) conversions.push_back(plan(component));
    const Component& first = model_.components[0];
    if (layout_.tp > 1 && std::ranges::none_of(conversions, [](const Conversion& own) {
          return own.mapping.has_rules;
        })) {
      refuse_unknown_model({first.catalog, *first.config});
    }
    return conversions;
  }

 private:
  /// Hosts never share a file, since NFS may then lose one's writes to a page.
  int64_t max_file_bytes(const Catalog& catalog) const {
    if (num_writers_ == 1) return options_.max_file_bytes;
    constexpr int64_t kSmallestPart = 16 * kMiB;
    return std::min(options_.max_file_bytes,
                    std::max(catalog.size_bytes() / num_writers_, kSmallestPart));
  }

  std::string about(const Component& component, const std::string& what) const {
    return model_.components.size() > 1 ? fmt::format("{} in {}", what, quote(component.name()))
                                        : what;
  }

  bool is_the_model(const Component& component) const {
    return &component == model_.components.data() && component.folder.empty();
  }

  Mapping plan_mapping(const Component& component, const ModelConfig& config) const {
    MappingOptions options{.layout = layout_,
                           .rules = options_.rules,
                           .invert = options_.invert,
                           .needs_rules = component.folder.empty() && component.is_main};
    if (options_.dtype)
      options.dequantize_to = [this](const std::string&) { return *options_.dtype; };
    if (is_the_model(component)) {
      options.for_vllm = is_vllm(options_.format);
      options.quantize = is_fp8(options_.quantize);
      return {component.catalog, config, options};
    }
    RESTRIDE_CHECK(
        is_the_model(model_.components[0]) ||
            (!options_.quantize && layout_.pp == 1 && layout_.ep == 1),
        "{} has several networks, and --quantize, pp and ep are for one; name its folder",
        quote(model_.root.native()));
    // Only an adapter has the layers and experts of the model beside it.
    if (is_vllm(options_.format)) options.layout = {};
    options.keeps_layers = component.stem() != "adapter_model";
    return {component.catalog, config, options};
  }

  Conversion plan(const Component& component) {
    const Component& first = model_.components[0];
    // An adapter in a subfolder has no config of the model that it adapts.
    const ModelConfig& config =
        component.config->exists() || !first.folder.empty() ? *component.config : *first.config;
    Conversion output{component, plan_mapping(component, config)};
    const Catalog& catalog = output.catalog();
    Partition& partition = output.mapping.partition;
    for (const std::string& note : output.mapping.notes) notes_.push_back(about(component, note));
    for (const std::string& note : options_.dry_run ? output.mapping.rule_notes : Notes()) {
      notes_.push_back(about(component, note));
    }
    if (options_.dtype) {
      std::vector<std::string> kept;
      output.casts = plan_casts(catalog, *component.config, *options_.dtype, kept);
      note_tensors(notes_, about(component, "not cast"), kept);
    }
    if (layout_.tp > 1) {
      std::vector<std::string> replicated;
      for (const auto& [name, tensor] : catalog.tensors) {
        const bool is_divided = layout_.has_experts_on_tp && partition.experts.contains(name);
        if (!partition.splits.contains(name) && !is_divided) replicated.push_back(name);
      }
      note_tensors(notes_, about(component, "replicated over tp"), replicated);
    }
    // Loaders read a model's small parts whole, such as a pooling head in its subfolder.
    if (!component.folder.empty() && first.folder.empty() && partition.splits.empty() &&
        partition.stages.empty() && partition.experts.empty()) {
      partition.layout = {};
      if (layout_.sharded && layout_.tp == 1) {
        notes_.push_back("replicated, as one file for all ranks: " + quote(component.name()));
      }
    }
    output.names = {component.stem(), component.entry,
                    component.takes_index ? max_file_bytes(catalog) : INT64_MAX,
                    component.needs_index, is_the_model(component) && is_vllm(options_.format)};
    if (!partition.layout.sharded) return output;
    if (layout_.tp > 1 && is_the_model(component) && !output.names.for_vllm &&
        to_lower(trim(options_.format)) == kSafetensors) {
      output.names.tied_embeddings = find_tied_embeddings(catalog, config);
    }
    // The model's own shards have one name, whatever it is called when whole.
    const bool is_taken = std::ranges::any_of(model_.components, [&](const Component& other) {
      return other.folder == component.folder && other.stem() == kDefaultStem;
    });
    if (component.is_main && !is_taken) output.names.stem = kDefaultStem;
    return output;
  }

  const ModelFolder& model_;
  const ReshardOptions& options_;
  TargetLayout layout_;
  int64_t num_writers_;
  Notes& notes_;
};

}  // namespace

std::vector<Conversion> plan_conversions(const ModelFolder& model, const ReshardOptions& options,
                                         int64_t num_writers, std::vector<std::string>& notes) {
  return ConversionPlanner(model, options, num_writers, notes).plan_all();
}

}  // namespace restride::checkpoint
