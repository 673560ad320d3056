#include "checkpoint/mapping/vllm.h"

#include <algorithm>

#include "checkpoint/formats/file_names.h"
#include "checkpoint/mapping/mapping.h"
#include "checkpoint/mapping/tp_plan.h"
#include "checkpoint/models/families.h"
#include "checkpoint/models/shapes.h"
#include "checkpoint/models/tensor_name.h"
#include "checkpoint/quantized/recoding.h"

namespace restride::checkpoint {
namespace {

constexpr const char* kVllmEmbeddings = "model.embed_tokens.weight";

bool is_tied(const ModelConfig& config) {
  return config.ties_embeddings().value_or(member(vllm_family(config), "is_tied") == true);
}

/// Joins what the workers hold under each name.
class ShardAssembler {
 public:
  ShardAssembler(Catalog& catalog, const ModelConfig& config)
      : catalog_(catalog), config_(config), rules_(vllm_family(config), config), counts_(config) {
    for (auto& [stored, tensor] : std::exchange(catalog.tensors, {})) {
      const std::vector<std::string_view> words = split(stored, '/');
      const int64_t stage = *parse_int(words[0]);
      const int64_t rank = *parse_int(words[1]);
      layout_.pp = std::max(layout_.pp, stage + 1);
      layout_.tp = std::max(layout_.tp, rank + 1);
      parts_[stored.substr(words[0].size() + words[1].size() + 2)].push_back(
          {rank, std::move(tensor)});
    }
  }

  void run() && {
    find_expert_form();
    for (const auto& [name, parts] : parts_) {
      catalog_.tensors[name] = {parts[0].tensor.dtype, whole_shape(name, parts[0].tensor.shape),
                                parts[0].tensor.pieces};
    }
    Partition partition{layout_};
    partition.splits = plan_splits({.catalog = catalog_,
                                    .config = config_,
                                    .tp = layout_.tp,
                                    .coverage = TpRequest::Coverage::kEverything,
                                    .is_even = true,
                                    .skips_experts = layout_.has_experts_on_tp},
                                   rules_)
                           .splits;
    if (layout_.ep > 1) partition.experts = plan_experts(catalog_, config_, rules_, layout_.ep);
    for (const auto& [name, parts] : parts_) place(name, parts, partition);
    check_expert_widths();
    catalog_.layout = layout_.num_ranks() > 1 ? "vLLM, " + to_string(layout_) : "vLLM, tp=1";
  }

 private:
  struct Part {
    int64_t rank;
    CatalogTensor tensor;
  };

  void find_expert_form() {
    for (const auto& [name, parts] : parts_) {
      const Dims& shape = parts[0].tensor.shape;
      if (shape.size() != 3 || !rules_.is_of_experts(name)) continue;
      layout_.has_experts_on_tp = shape[0] != config_.experts().value_or(shape[0]);
      layout_.ep = layout_.has_experts_on_tp ? layout_.tp : 1;
    }
  }

  Dims whole_shape(const std::string& name, Dims shape) const {
    if (layout_.has_experts_on_tp && shape.size() == 3 && rules_.is_of_experts(name)) {
      shape[0] = *config_.experts();
      return shape;
    }
    const std::string weight = name.substr(0, name.rfind(kFp8ScaleSuffix));
    const CutRule* const rule = rules_.find_cut(weight, &shape, counts_);
    if (rule == nullptr || !rule->dim || *rule->dim >= shape.size()) return shape;
    // A rank has as large a share of the extent as of the heads, of which some may repeat.
    int64_t heads = rule->segments.empty() ? layout_.tp : 0;
    int64_t own_heads = rule->segments.empty() ? 1 : 0;
    for (const Json& segment : rule->segments) {
      const int64_t count = std::min<int64_t>(counts_.get(segment["heads"], name), INT32_MAX);
      heads += count;
      own_heads += ceil_div(count, layout_.tp);
    }
    int64_t& extent = shape[static_cast<int>(*rule->dim)];
    extent = std::min<int64_t>(extent, INT32_MAX / 4) * heads / own_heads;
    return shape;
  }

  /// Some of vLLM's kernels have each rank's part padded.
  void check_expert_widths() const {
    const auto width = config_.count({"moe_intermediate_size", "intermediate_size"});
    for (const auto& [name, tensor] : catalog_.tensors) {
      if (!name.ends_with(".w2_weight") || tensor.shape.empty() || !width ||
          tensor.shape.back() == *width)
        continue;
      bad_file(catalog_.path_of(tensor.pieces[0]),
               "has experts of {} units in tensor {}, and the config's have {}; vLLM has padded or "
               "repacked them for its kernels",
               tensor.shape.back(), quote(name), *width);
    }
  }

  void place(const std::string& name, const std::vector<Part>& parts, const Partition& partition) {
    CatalogTensor& whole = catalog_.tensors.at(name);
    whole.pieces.clear();
    std::set<int64_t> ranks;
    for (const auto& [rank, tensor] : parts) {
      plan::Region region = *partition.region_of(name, whole.shape, rank);
      if (tensor.dtype != whole.dtype || tensor.shape != plan::local_shape(region)) {
        bad_file(catalog_.path_of(tensor.pieces[0]),
                 "has tensor {} as {} {}, and rank {} of {} has {} {} by the config; a shard is "
                 "missing, or vLLM has repacked this one for its kernels",
                 quote(name), to_string(tensor.dtype), to_string(tensor.shape), rank, layout_.tp,
                 to_string(whole.dtype), to_string(plan::local_shape(region)));
      }
      whole.pieces.push_back(tensor.pieces[0]);
      whole.pieces.back().region = catalog_.intern(std::move(region));
      ranks.insert(rank);
    }
    if (std::ssize(ranks) < layout_.tp) {
      bad_file(catalog_.path_of(whole.pieces[0]),
               "has tensor {}, which only {} of {} ranks have; add the missing files", quote(name),
               ranks.size(), layout_.tp);
    }
  }

  Catalog& catalog_;
  const ModelConfig& config_;
  Rules rules_;
  Counts counts_;
  TargetLayout layout_{.sharded = true};
  std::map<std::string, std::vector<Part>> parts_;
};

}  // namespace

const Json& vllm_family(const ModelConfig& config) {
  if (const Json* const family = rule_family_of(config.model_type(), kVllm)) return *family;
  if (!config.exists()) {
    bad_file(config.path(), "is missing, and vLLM's shards need it; name one with --config");
  }
  std::vector<std::string> known;
  for (const Json& family : rule_families()) {
    if (member(family, "format") != kVllm) continue;
    for (const Json& type : member(family, "model_types")) known.push_back(type);
  }
  std::ranges::sort(known);
  bad_file(config.path(), "has model_type {}, and restride knows vLLM's shards only of {}",
           quote(config.model_type()), quote_some(known, known.size()));
}

EditResult edit_for_vllm(Catalog& catalog, const Rules& rules, const ModelConfig& config) {
  std::vector<QuantizedWeight> weights = find_quantized_weights(catalog, config);
  std::erase_if(weights, [](const QuantizedWeight& weight) { return !weight.is_block_fp8(); });
  if (const auto name = find_quantized(catalog, config, stored_names(weights))) {
    fail(
        "--format vllm takes no quantized weights but block FP8, and tensor {} is of another "
        "form; add --dtype bf16 or --quantize fp8",
        quote(*name));
  }
  const auto embeddings = catalog.tensors.find(kVllmEmbeddings);
  if (embeddings == catalog.tensors.end() || !is_whole_model(catalog, config)) {
    bad_file(config.path(),
             "describes tensors that the source lacks, and vLLM needs them all, named as {} is; "
             "--select takes a trainer's prefix off",
             quote(kVllmEmbeddings));
  }
  // vLLM needs a tied head under its own name, and on seeing it builds the model untied.
  if (member(vllm_family(config), "has_head") == false) {
    catalog.erase(kHeadName);
  } else if (is_tied(config)) {
    catalog.tensors.try_emplace(kHeadName, embeddings->second);
  }
  RESTRIDE_CHECK(is_tied(config) || catalog.tensors.contains(kHeadName),
                 "--format vllm needs tensor {}, since the config does not tie it",
                 quote(kHeadName));
  std::vector<std::string> beyond;
  for (const auto& [name, tensor] : catalog.tensors) {
    if (parse_int(leaf_of(layer_of(name))) >= config.layers()) beyond.push_back(name);
  }
  for (const std::string& name : beyond) catalog.erase(name);
  EditResult result = apply_edits(catalog, rules, config, /*invert=*/false);
  result.dropped.insert(result.dropped.end(), beyond.begin(), beyond.end());
  return result;
}

void assemble_vllm_shards(Catalog& catalog, const ModelConfig& config) {
  ShardAssembler(catalog, config).run();
}

void edit_from_vllm(Catalog& catalog, const ModelConfig& config) {
  if (is_tied(config) && catalog.tensors.contains(kHeadName)) {
    const CatalogTensor head = catalog.tensors.at(kHeadName);
    catalog.erase(kHeadName);
    const auto [entry, is_new] = catalog.tensors.try_emplace(kVllmEmbeddings, head);
    CatalogTensor& embeddings = entry->second;
    if (embeddings.shape != head.shape || embeddings.dtype != head.dtype) {
      bad_file(config.path(), "ties tensor {} to embeddings of another shape", quote(kHeadName));
    }
    // As replicas, the two are compared.
    if (!is_new) std::ranges::copy(head.pieces, std::back_inserter(embeddings.pieces));
  }
  apply_edits(catalog, Rules(vllm_family(config), config), config, /*invert=*/true);
  if (!is_whole_model(catalog, config)) {
    bad_file(config.path(), "describes tensors that vLLM's shards lack; add the missing files");
  }
}

}  // namespace restride::checkpoint
