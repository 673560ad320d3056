#include "checkpoint/mapping/partition.h"

#include <algorithm>

#include "checkpoint/models/language_model.h"
#include "checkpoint/models/tensor_name.h"
#include "plan/sharding/sharding.h"

namespace restride::checkpoint {
namespace {

/// The first ranks take one more, as in vLLM: 6 on 4 ranks are 2, 2, 1 and 1.
Interval experts_of(int64_t count, int64_t ranks, int64_t rank) {
  const auto start = [&](int64_t r) { return r * (count / ranks) + std::min(r, count % ranks); };
  return {start(rank), start(rank + 1)};
}

/// The stages before the last, which has the head, take one more, as in vLLM: 6 layers on 4 stages
/// are 1, 2, 2 and 1.
int64_t stage_of(int64_t layer, int64_t layers, int64_t stages) {
  const int64_t least = layers / stages;
  const int64_t larger = layers % stages;
  const int64_t before = stages - 1 - larger;
  if (layer < before * least) return layer / least;
  return std::min(before + (layer - before * least) / (least + 1), before + larger);
}

/// "a.experts" and 3 for "a.experts.3.w", or for "a.experts.expert_3.w".
std::optional<std::pair<std::string_view, int64_t>> numbered_expert(std::string_view name) {
  std::optional<std::pair<std::string_view, int64_t>> found;
  int numbers = 0;
  for (std::string_view word : split(name, '.')) {
    const std::string_view before(name.begin(), word.begin());
    const bool is_named = word.starts_with("expert_") || before.ends_with("experts.");
    if (word.starts_with("expert_")) word.remove_prefix(word.find('_') + 1);
    const std::optional<int64_t> number = parse_int(word);
    if (!number || *number < 0 || *number >= INT32_MAX) continue;
    if (is_named) return std::pair(before, *number);
    // Under another name, it is the last number after the layer's.
    if (++numbers > 1 && name.find("experts.") == std::string::npos) found = {before, *number};
  }
  return found;
}

/// "model.layers" and 3 for "model.layers.3.mlp.w", without a trainer's prefixes.
std::optional<std::pair<std::string, int64_t>> numbered_layer(const std::string& parameter) {
  const std::string_view layer = layer_of(without_prefixes(parameter));
  const std::string_view list = parent_of(layer);
  if (!is_one_of(leaf_of(list), {"layers", "layer", "h", "block", "blocks", "transformer_blocks",
                                 "single_transformer_blocks"})) {
    return std::nullopt;
  }
  const int64_t number = *parse_int(leaf_of(layer));
  RESTRIDE_CHECK(0 <= number && number < INT32_MAX, "tensor {} has no layer's number",
                 quote(parameter));
  return std::pair(std::string(list), number);
}

/// The model's lists of layers, one after the other.
class LayerOrder {
 public:
  void add(const std::string& list, int64_t number) {
    int64_t& size = sizes_[key_of(list)];
    size = std::max(size, number + 1);
  }

  /// Layers beyond the config's predict further tokens, after the head.
  void finish(std::optional<int64_t> configured) {
    if (sizes_.size() == 1 && configured) sizes_.begin()->second = *configured;
    for (const auto& [list, size] : sizes_) {
      starts_[list] = count_;
      count_ += size;
    }
  }

  int64_t count() const { return count_; }
  bool has_several_lists() const { return sizes_.size() > 1; }
  int64_t position(const std::string& list, int64_t number) const {
    return starts_.at(key_of(list)) + number;
  }

 private:
  using Key = std::pair<int, std::string>;

  static Key key_of(const std::string& list) {
    return {matches_any(list, {"*decoder*", "*single_*", "H_module.*"}) ? 1 : 0, list};
  }

  std::map<Key, int64_t> sizes_;
  std::map<Key, int64_t> starts_;
  int64_t count_ = 0;
};

}  // namespace

std::optional<plan::Region> Partition::region_of(const std::string& name, const Dims& shape,
                                                 int64_t rank) const {
  const TargetLayout::Place place = layout.place_of(rank);
  if (const auto own = stages.find(name); own != stages.end()) {
    const auto& [range, also_last] = own->second;
    const bool is_within = range.begin <= place.pp && place.pp < range.end;
    if (!is_within && !(also_last && place.pp == layout.pp - 1)) return std::nullopt;
  }
  plan::Region region = plan::to_region(Box::whole(shape));
  if (const auto own = experts.find(name); own != experts.end()) {
    const ExpertCut& cut = own->second;
    const Interval mine = experts_of(cut.count, layout.ep, place.ep);
    if (cut.number && (*cut.number < mine.begin || *cut.number >= mine.end)) return std::nullopt;
    if (!cut.number) {
      const int64_t each = cut.is_interleaved ? 1 : shape[cut.dim] / cut.count;
      region[cut.dim] = {};
      for (int64_t first = 0; first < shape[cut.dim]; first += cut.count * each) {
        region[cut.dim].append({first + mine.begin * each, first + mine.end * each});
      }
    }
  }
  if (const auto own = splits.find(name); own != splits.end()) {
    plan::IndexSet& indices = region[own->second.dim];
    indices = plan::intersect(indices, own->second.indices(layout.tp, place.tp));
  }
  if (!region.empty()) region[0] = plan::cut(region[0], Shard{0}, layout.fsdp, place.fsdp);
  return region;
}

std::map<std::string, ExpertCut> plan_experts(const Catalog& catalog, const ModelConfig& config,
                                              const Rules& rules, int64_t ep) {
  struct Found {
    const std::string* name;
    TensorName parts;
    std::string list;
    std::optional<int64_t> number;
  };
  std::vector<Found> found;
  std::map<std::string, int64_t> counts;
  const LanguageModel language(catalog, config);
  for (const auto& [name, tensor] : catalog.tensors) {
    const TensorName parts(name);
    if (!rules.is_of_experts(parts.parameter) || language.excludes(name)) continue;
    if (const auto expert = numbered_expert(parts.parameter)) {
      found.push_back({&name, parts, std::string(without_prefixes(expert->first)), expert->second});
      int64_t& count = counts[found.back().list];
      count = std::max({count, expert->second + 1, config.experts().value_or(0)});
    } else if (product(tensor.shape) > 1) {
      found.push_back({&name, parts, std::string(layer_of(without_prefixes(parts.parameter))), {}});
      if (tensor.shape.size() > 2) counts[found.back().list] = tensor.shape[0];
    }
  }
  RESTRIDE_CHECK(!found.empty(),
                 R"(ep={} needs routed experts, and no tensor is named as theirs are; give them a )"
                 R"(rule with "experts": true, or leave ep out)",
                 ep);
  std::map<std::string, ExpertCut> cuts;
  for (const auto& [name, parts, list, number] : found) {
    ExpertCut cut{counts.contains(list) ? counts[list] : config.experts().value_or(0), number};
    const Dims& shape = catalog.tensors.at(*name).shape;
    cut.is_interleaved = !number && parts.adapter == TensorName::Adapter::kOutput;
    cut.dim = cut.is_interleaved ? shape.size() - 1 : 0;
    const bool is_adapter = parts.adapter != TensorName::Adapter::kNone;
    RESTRIDE_CHECK(number || (cut.count > 0 && (is_adapter ? shape[cut.dim] % cut.count == 0
                                                           : shape[cut.dim] == cut.count)),
                   R"(ep={} cannot divide tensor {} of shape {}: its experts are neither numbered )"
                   R"(nor its first dimension; unstack it by a rule, or give it "experts": false)",
                   ep, quote(*name), to_string(shape));
    RESTRIDE_CHECK(ep <= cut.count, "ep={} is more than the {} experts beside tensor {}", ep,
                   cut.count, quote(*name));
    cuts.emplace(*name, cut);
  }
  return cuts;
}

std::map<std::string, Stages> plan_stages(const Catalog& catalog, const ModelConfig& config,
                                          const Rules& rules, int64_t pp) {
  const LanguageModel language(catalog, config);
  LayerOrder order;
  std::map<std::string, std::pair<std::string, int64_t>> layers;
  std::map<std::string, Stage> others;
  bool has_head = false;
  for (const auto& [name, tensor] : catalog.tensors) {
    const std::string parameter = TensorName(name).parameter;
    std::optional<Stage> stage = rules.find_stage(parameter);
    if (!stage && language.excludes(name)) stage = Stage::kFirst;
    const auto layer = stage ? std::nullopt : numbered_layer(parameter);
    if (layer) {
      order.add(layer->first, layer->second);
      layers.emplace(name, *layer);
    } else if (stage) {
      others.emplace(name, *stage);
      has_head = has_head || (stage == Stage::kLast && tensor.shape.size() == 2 &&
                              matches_any(parameter, {"*lm_head*", "*embed_out*", "*unembed*"}));
    }
  }
  order.finish(config.layers());
  RESTRIDE_CHECK(pp <= order.count(),
                 "pp={} needs a layer for each stage, and {} are numbered as in 'layers.0.'", pp,
                 order.count());
  std::map<std::string, Stages> stages;
  for (const auto& [name, layer] : layers) {
    const int64_t stage = stage_of(order.position(layer.first, layer.second), order.count(), pp);
    stages[name] = {{stage, stage + 1}};
  }
  const bool is_tied = config.ties_embeddings().value_or(!has_head);
  for (const auto& [name, stage] : others) {
    const bool embeds_tokens =
        stage == Stage::kFirst && !language.excludes(name) &&
        !matches_any(name, {"*wpe*", "*position*", "*token_type*", "*[nN]orm*"}) &&
        matches_any(name, {"*embed*", "*wte*"});
    // An encoder and its decoder both embed tokens, wherever the decoder starts.
    if (stage == Stage::kAll || (embeds_tokens && order.has_several_lists())) continue;
    const int64_t only = stage == Stage::kFirst ? 0 : pp - 1;
    stages[name] = {{only, only + 1}, embeds_tokens && is_tied};
  }
  return stages;
}

}  // namespace restride::checkpoint
