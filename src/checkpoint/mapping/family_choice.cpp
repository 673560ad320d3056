#include "checkpoint/mapping/family_choice.h"

#include <algorithm>

#include "checkpoint/models/families.h"
#include "checkpoint/models/tensor_name.h"

namespace restride::checkpoint {
namespace {

/// Nothing unless the rules cut some layer, and break none.
std::optional<TpPlan> try_rules(TpRequest request, TpRequest::Coverage coverage,
                                const Rules& rules) {
  request.coverage = coverage;
  request.tp = 1;  // whether they fit does not depend on it
  try {
    TpPlan plan = plan_splits(request, rules);
    const bool cuts_a_layer = std::ranges::any_of(plan.splits, [](const auto& entry) {
      return !matches_any(entry.first, {"*embed*", "*wte*", "*lm_head*", "*predictions*"});
    });
    return cuts_a_layer ? std::optional(std::move(plan)) : std::nullopt;
  } catch (const ValueError&) {
    return std::nullopt;
  }
}

/// A rules file in one line, from the family that cuts most.
std::optional<std::string> rules_to_offer(const TpRequest& request) {
  std::optional<std::string> best;
  size_t most = 0;
  for (const Json& family : rule_families()) {
    if (!family.contains("unlisted")) continue;
    const Rules rules(family, request.config);
    const std::optional<TpPlan> plan = try_rules(request, TpRequest::Coverage::kOffered, rules);
    if (!plan || plan->splits.size() <= most) continue;
    most = plan->splits.size();
    std::string text;
    for (const auto& [rule, names] : plan->served) text += (text.empty() ? "" : ", ") + rule->text;
    best = fmt::format(R"({{"rules": [{}]}})", text);
  }
  return best;
}

}  // namespace

const Json* choose_family(const TpRequest& request) {
  const std::string type = request.config.language_type();
  if (const Json* const family = rule_family_of(type)) return family;
  for (const Json& family : rule_families()) {
    if (type.empty() || member(family, "unlisted") != "served") continue;
    const Rules rules(family, request.config);
    const std::optional<TpPlan> plan = try_rules(request, TpRequest::Coverage::kEverything, rules);
    // Only heads let the config confirm that the names mean what they do in the family.
    if (plan && std::ranges::any_of(plan->served, [](const auto& entry) {
          return entry.first->has_attention_heads && !layer_of(entry.second[0]).empty();
        })) {
      return &family;
    }
  }
  return nullptr;
}

void refuse_unknown_model(const TpRequest& request) {
  const ModelConfig& config = request.config;
  std::string cause = path_exists(config.path()) ? "holds no JSON object, so the model has"
                                                 : "is missing, so the model has";
  if (config.exists()) {
    cause =
        fmt::format("model_type {} has", excerpt(member(config.language_model(), "model_type")));
  }
  const std::optional<std::string> sample = rules_to_offer(request);
  bad_file(config.path(),
           "{} no built-in tensor-parallel rules; use {}--to fsdp=N, or --rules with a file {}",
           cause, config.exists() ? "" : "--config with the base model, ",
           sample ? "of these, which fit its names and shapes: " + *sample
                  : "as docs/reference/models.md describes ('restride inspect' lists the tensors)");
}

}  // namespace restride::checkpoint
