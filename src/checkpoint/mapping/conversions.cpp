#include "checkpoint/mapping/conversions.h"

#include "checkpoint/mapping/tp_plan.h"
#include "checkpoint/models/families.h"
#include "checkpoint/report.h"

namespace restride::checkpoint {
namespace {

class ConversionPlanner {
 public:
  ConversionPlanner(const ModelFolder& model, const ReshardOptions& options, int64_t num_writers,
                    Notes& notes)
      : model_(model),
        options_(options),
        layout_(parse_target_layout(options.to)),
        num_writers_(num_writers),
        notes_(notes) {
    if (options.rules) rules_.emplace(read_json_file(*options.rules), *options.rules);
  }

  std::vector<Conversion> plan_all() {
    std::vector<Conversion> conversions;
    conversions.reserve(model_.components.size());
    for (const Component& component : model_.components) conversions.push_back(plan(component));
    if (layout_.tp > 1 && !rules_ && !has_builtin_rules_) {
      const Component& first = model_.components[0];
      plan_builtin_splits(first.catalog, *first.config, layout_.tp);  // throws, with advice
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

  TpSplits plan_cuts(const Component& component) {
    const Component& first = model_.components[0];
    // An adapter in a subfolder has no config of the model that it adapts.
    const ModelConfig& config =
        component.config->exists() || !first.folder.empty() ? *component.config : *first.config;
    if (rules_) return plan_splits(component.catalog, config, *rules_, layout_.tp);
    const bool is_the_model = component.folder.empty() && component.is_main;
    if (!is_the_model && rule_family_of(config) == nullptr) return {};
    has_builtin_rules_ = true;
    return plan_builtin_splits(component.catalog, config, layout_.tp);
  }

  Conversion plan(const Component& component) {
    Conversion output{component};
    if (options_.dtype) {
      std::vector<std::string> kept;
      output.casts = plan_casts(component.catalog, *component.config, *options_.dtype, kept);
      note_tensors(notes_, about(component, "not cast"), kept);
    }
    if (layout_.tp > 1) {
      output.splits = plan_cuts(component);
      std::vector<std::string> replicated;
      for (const auto& [name, tensor] : component.catalog.tensors) {
        if (!output.splits.contains(name)) replicated.push_back(name);
      }
      note_tensors(notes_, about(component, "replicated over tp"), replicated);
    }
    // Loaders read a model's small parts whole, such as a pooling head in its subfolder.
    const bool stays_whole =
        !component.folder.empty() && model_.components[0].folder.empty() && output.splits.empty();
    if (!stays_whole) {
      output.layout = layout_;
    } else if (layout_.sharded && layout_.tp == 1) {
      notes_.push_back("replicated, as one file for all ranks: " + quote(component.name()));
    }
    output.names = {component.stem(), component.entry,
                    component.takes_index ? max_file_bytes(component.catalog) : INT64_MAX,
                    component.needs_index};
    if (!output.layout.sharded) return output;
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
  std::optional<TpRules> rules_;
  bool has_builtin_rules_ = false;
};

}  // namespace

std::vector<Conversion> plan_conversions(const ModelFolder& model, const ReshardOptions& options,
                                         int64_t num_writers, std::vector<std::string>& notes) {
  return ConversionPlanner(model, options, num_writers, notes).plan_all();
}

}  // namespace restride::checkpoint
