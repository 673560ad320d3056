#include "checkpoint/mapping/mapping.h"

#include <algorithm>

#include "checkpoint/mapping/family_choice.h"
#include "checkpoint/mapping/vllm.h"
#include "checkpoint/models/families.h"
#include "checkpoint/quantized/recoding.h"
#include "checkpoint/rules/editing.h"

namespace restride::checkpoint {
namespace {

void note_cuts(Notes& notes, const Rules& rules, const TpPlan& plan) {
  for (const CutRule& rule : rules.cuts()) {
    const std::string what = fmt::format(
        "{} ({})", rule.label, rule.dim ? fmt::format("cut dimension {}", *rule.dim) : "replicate");
    if (const auto served = plan.served.find(&rule); served != plan.served.end()) {
      note_tensors(notes, what, served->second);
    } else if (!rule.is_built_in) {
      notes.push_back(what + ": matched nothing");
    }
  }
}

}  // namespace

bool is_vllm(std::string_view format) { return to_lower(trim(format)) == kVllm; }

bool is_fp8(const std::optional<std::string>& quantize) {
  RESTRIDE_CHECK(!quantize || to_lower(trim(*quantize)) == "fp8",
                 "--quantize {} is not fp8, the one form that restride makes", quote(*quantize));
  return quantize.has_value();
}

Mapping::Mapping(const Catalog& source, const ModelConfig& config, const MappingOptions& options)
    : partition{options.layout}, source_(&source) {
  std::optional<Rules> rules;
  if (options.rules) rules.emplace(*options.rules, config);
  const bool quantizes = dequantize(config, options);
  EditResult edits;
  if (rules && !rules->edits().empty()) {
    edits = apply_edits(edited(), *rules, config, options.invert);
    RESTRIDE_CHECK(!catalog().tensors.empty(), "the rules of {} drop every tensor",
                   quote(options.rules->native()));
    rule_notes = std::move(edits.notes);
    note_tensors(notes, "dropped", edits.dropped);
    for (const Edit& edit : rules->edits()) {
      if (!options.invert || edit.kind != Edit::Kind::kDrop) continue;
      notes.push_back(fmt::format("not brought back: what {} dropped", edit.label));
    }
  }
  if (quantizes) quantize(config);
  if (options.for_vllm) {
    if (rules && !rules->leaves_cuts_open()) {
      rules->refuse("has rules that cut, and --format vllm cuts as vLLM does", "leave them out");
    }
    if (!edits.rearranged.empty()) {
      rules->refuse(fmt::format("tensor {} has been rearranged, so no rule for vLLM can place it",
                                quote(*edits.rearranged.begin())),
                    "convert to full with these rules first");
    }
    rules.emplace(vllm_family(config), config);
    const EditResult own = edit_for_vllm(edited(), *rules, config);
    rule_notes.insert(rule_notes.end(), own.notes.begin(), own.notes.end());
    note_tensors(notes, "dropped, since vLLM has no place for them", own.dropped);
  }
  cut(config, options, std::move(rules), std::move(edits.rearranged));
  if (!options.for_vllm) return;
  for (auto& [name, stages] : partition.stages) stages.also_last = false;  // the head is apart
}

Catalog& Mapping::edited() {
  if (!edited_) edited_ = std::make_unique<Catalog>(source_->copy());
  return *edited_;
}

/// Gives whether the weights are still to be quantized.
bool Mapping::dequantize(const ModelConfig& config, const MappingOptions& options) {
  if (!options.dequantize_to && !options.quantize) return false;
  const std::vector<QuantizedWeight> weights = find_quantized_weights(catalog(), config);
  refuse_unknown_codes(catalog(), config, weights,
                       fmt::format("{} would part its codes from their scales; dequantize the "
                                   "model with its own library first",
                                   options.quantize ? "--quantize" : "--dtype"));
  if (weights.empty()) return options.quantize;
  if (options.quantize && std::ranges::all_of(weights, &QuantizedWeight::is_block_fp8)) {
    notes.emplace_back("the source is in block FP8 already, and keeps its codes");
    return false;
  }
  const auto as_bfloat16 = [](const std::string&) { return DType::kBFloat16; };
  note_tensors(notes, "dequantized",
               checkpoint::dequantize(edited(), config,
                                      options.dequantize_to ? options.dequantize_to : as_bfloat16));
  requantization.drops_old = true;
  return options.quantize;
}

void Mapping::quantize(const ModelConfig& config) {
  Quantization done = quantize_to_fp8(edited(), config);
  RESTRIDE_CHECK(!done.weights.empty(),
                 "--quantize fp8 finds no matrix named as in 'layers.0.mlp.up_proj.weight'; "
                 "'restride inspect' lists the tensors");
  note_tensors(notes, "quantized", done.weights);
  note_tensors(notes, "with a short last block, which transformers' own dequantizer misreads",
               done.uneven);
  requantization = {.drops_old = true, .unquantized_modules = std::move(done.other_modules)};
}

void Mapping::cut(const ModelConfig& config, const MappingOptions& options,
                  std::optional<Rules> rules, std::set<std::string> rearranged) {
  const TargetLayout& layout = options.layout;
  TpRequest request{.catalog = catalog(),
                    .config = config,
                    .tp = layout.tp,
                    .is_even = options.for_vllm,
                    .skips_experts = layout.has_experts_on_tp,
                    .rearranged = std::move(rearranged)};
  if (options.for_vllm) {
    request.coverage = TpRequest::Coverage::kEverything;
  } else if (rules && !rules->leaves_cuts_open()) {
    request.coverage = TpRequest::Coverage::kBlocks;
  }
  std::optional<Rules> built_in;
  if (!rules || rules->cuts().empty()) {
    const Json* const family =
        layout.tp > 1 ? choose_family(request) : rule_family_of(config.language_type());
    const bool needs_family = layout.tp > 1 && (!rules || rules->leaves_cuts_open());
    if (family == nullptr && needs_family && options.needs_rules) refuse_unknown_model(request);
    has_rules = family != nullptr;
    built_in.emplace(
        has_rules && (!rules || needs_family) ? *family : *rule_family_named("placement"), config);
    if (has_rules && rule_family_of(config.language_type()) == nullptr) {
      notes.push_back(fmt::format("model_type {} is not listed, and fits the family {} exactly",
                                  quote(config.language_type()), excerpt(member(*family, "name"))));
    }
  }
  has_rules = has_rules || (rules && !rules->leaves_cuts_open()) || !built_in;
  if ((layout.tp > 1 && has_rules) || options.for_vllm) {
    const Rules& cutting = built_in ? *built_in : *rules;
    TpPlan plan = plan_splits(request, cutting);
    if (layout.tp > 1) {
      note_cuts(rule_notes, cutting, plan);
      partition.splits = std::move(plan.splits);
    }
  }
  if (options.keeps_layers) return;
  const Rules& placing = rules ? *rules : *built_in;
  if (layout.ep > 1) partition.experts = plan_experts(catalog(), config, placing, layout.ep);
  if (layout.pp > 1) partition.stages = plan_stages(catalog(), config, placing, layout.pp);
}

}  // namespace restride::checkpoint
