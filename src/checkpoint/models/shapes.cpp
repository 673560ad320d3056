#include "checkpoint/models/shapes.h"

#include <algorithm>
#include <array>

#include "checkpoint/models/tensor_name.h"
#include "core/numbers/dtype_traits.h"

namespace restride::checkpoint {
namespace {

enum class Size : uint8_t { kVocabulary, kHidden, kQueries, kKeys, kIntermediate };

struct ExpectedSize {
  std::string_view name;
  int dim;
  Size size;
};

/// The names that most models use. Sizes from kQueries on mean the same only in the types that
/// check_shapes lists.
constexpr auto kExpectedSizes = std::to_array<ExpectedSize>({
    {"embed_tokens.weight", 0, Size::kVocabulary},
    {"wte.weight", 0, Size::kVocabulary},
    {"embeddings.word_embeddings.weight", 0, Size::kVocabulary},
    {"word_embeddings.weight", 0, Size::kVocabulary},
    {"tok_embeddings.weight", 0, Size::kVocabulary},
    {"embed_in.weight", 0, Size::kVocabulary},
    {"shared.weight", 0, Size::kVocabulary},
    {"lm_head.weight", 0, Size::kVocabulary},
    {"embed_tokens.weight", 1, Size::kHidden},
    {"wte.weight", 1, Size::kHidden},
    {"norm.weight", 0, Size::kHidden},
    {"ln_f.weight", 0, Size::kHidden},
    {"h.*.ln_1.weight", 0, Size::kHidden},
    {"layers.*.input_layernorm.weight", 0, Size::kHidden},
    {"layers.*.self_attn.o_proj.weight", 0, Size::kHidden},
    {"layers.*.mlp.down_proj.weight", 0, Size::kHidden},
    {"h.*.attn.c_attn.weight", 0, Size::kHidden},
    {"encoder.layer.*.output.dense.weight", 0, Size::kHidden},
    {"layers.*.self_attn.q_proj.weight", 0, Size::kQueries},
    {"layers.*.self_attn.o_proj.weight", 1, Size::kQueries},
    {"h.*.attn.c_proj.weight", 0, Size::kQueries},
    {"encoder.layer.*.attention.self.query.weight", 0, Size::kQueries},
    {"layers.*.self_attn.k_proj.weight", 0, Size::kKeys},
    {"layers.*.self_attn.v_proj.weight", 0, Size::kKeys},
    {"layers.*.mlp.gate_proj.weight", 0, Size::kIntermediate},
    {"layers.*.mlp.up_proj.weight", 0, Size::kIntermediate},
    {"layers.*.mlp.down_proj.weight", 1, Size::kIntermediate},
    {"encoder.layer.*.intermediate.dense.weight", 0, Size::kIntermediate},
});

/// As the table has it, or "" for a tensor that is no parameter of the model's own.
std::string table_name(const std::string& stored) {
  const TensorName name(stored);
  if (!name.state.empty() || name.adapter != TensorName::Adapter::kNone) return "";
  std::string_view rest = without_prefixes(name.parameter);
  if (is_one_of(rest.substr(0, rest.find('.')),
                {"transformer", "language_model", "gpt_neox", "bert", "roberta", "distilbert"})) {
    rest = without_prefixes(rest.substr(rest.find('.') + 1));
  }
  return std::string(rest);
}

bool is_embedding(std::string_view name) {
  return name != "lm_head.weight" && std::ranges::any_of(kExpectedSizes, [&](const auto& entry) {
           return entry.name == name && entry.size == Size::kVocabulary;
         });
}

std::optional<int64_t> size_in(const ModelConfig& config, const ExpectedSize& entry) {
  if (entry.size == Size::kVocabulary) {
    // A draft model for speculative decoding predicts fewer tokens than it reads.
    return is_embedding(entry.name) ? config.count({"vocab_size"})
                                    : config.count({"draft_vocab_size", "vocab_size"});
  }
  if (entry.size == Size::kHidden) return config.hidden_size();
  if (entry.size == Size::kIntermediate) return config.count({"intermediate_size"});
  if (!config.heads() || !config.head_size() || !member(config.json(), "pruned_heads").empty()) {
    return std::nullopt;
  }
  const std::optional<int64_t> keys = config.count({"num_key_value_heads"});
  return *config.head_size() * (entry.size == Size::kKeys && keys ? *keys : *config.heads());
}

/// Trainers round a vocabulary up for their kernels' sake.
bool is_padding(int64_t rows, int64_t vocabulary) {
  constexpr int64_t kMostPadding = 8192;
  return rows > vocabulary && rows % 8 == 0 && rows - vocabulary < kMostPadding;
}

/// A layer's norms are as wide as the embeddings. That shows a lost shard without any config.
void check_against_embeddings(const Catalog& catalog) {
  int64_t width = 0;
  for (const auto& [name, tensor] : catalog.tensors) {
    if (tensor.shape.size() == 2 && is_embedding(table_name(name))) width = tensor.shape[1];
  }
  for (const auto& [name, tensor] : catalog.tensors) {
    if (tensor.shape.size() == 1 && tensor.shape[0] < width &&
        is_one_of(without_numbers(table_name(name)),
                  {"norm.weight", "ln_f.weight", "layers.*.input_layernorm.weight"})) {
      bad_file(catalog.files.back().path,
               "is not the last shard: tensor {} ends at {}, and the embeddings are {} wide; add "
               "the missing shards",
               quote(name), tensor.shape[0], width);
    }
  }
}

}  // namespace

void check_shapes(const Catalog& catalog, const ModelConfig& config) {
  const bool is_known = is_one_of(
      config.model_type(),
      {"bert", "gpt2", "llama", "mistral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"});
  for (const auto& [name, tensor] : catalog.tensors) {
    if (!config.exists() || !is_floating(tensor.dtype)) continue;  // integers may be packed
    const std::string pattern = without_numbers(table_name(name));
    for (const ExpectedSize& entry : kExpectedSizes) {
      if (entry.name != pattern || entry.dim >= tensor.shape.size()) continue;
      const int64_t found = tensor.shape[entry.dim];
      const int64_t expected = size_in(config, entry).value_or(found);
      const bool is_vocabulary = entry.size == Size::kVocabulary;
      if (found == expected || (is_vocabulary && is_padding(found, expected))) continue;
      const bool is_cut_short =
          found < expected &&
          (is_vocabulary || (entry.size == Size::kHidden && catalog.has_inferred_shapes));
      if (!is_known && !is_cut_short) continue;
      bad_file(config.path(), "gives tensor {} a size of {} in dimension {}, and it has {}; {}",
               quote(name), expected, entry.dim, found,
               catalog.has_inferred_shapes && found < expected
                   ? "a shard is missing, so add it"
                   : "put the config of these weights beside them");
    }
  }
  if (catalog.has_inferred_shapes) check_against_embeddings(catalog);
}

bool is_whole_model(const Catalog& catalog, const ModelConfig& config) {
  const std::optional<int64_t> num_layers = config.layers();
  if (!num_layers) return false;
  std::map<std::string, std::set<std::string>> layers;
  std::set<std::string> others;
  for (const auto& [stored, tensor] : catalog.tensors) {
    const std::string name = table_name(stored);
    if (const std::string_view layer = layer_of(name); !layer.empty()) {
      layers[std::string(layer)].insert(name.substr(layer.size()));
    } else if (!name.empty()) {
      others.insert(name);
    }
  }
  std::set<std::set<std::string>> kinds;
  for (int64_t i = 0; i < *num_layers; ++i) {
    auto layer = layers.end();
    for (const char* list : {"layers", "h", "encoder.layer", "blocks"}) {
      if (layer == layers.end()) layer = layers.find(fmt::format("{}.{}", list, i));
    }
    if (layer == layers.end()) return false;
    kinds.insert(layer->second);
  }
  const auto is_norm = [](const std::string& name) {
    return matches_any(name, {"*norm.weight", "*ln_?.weight", "*Norm.weight"});
  };
  const int64_t experts = config.experts().value_or(0);
  for (const std::set<std::string>& kind : kinds) {
    std::map<std::string, int64_t> counts;
    for (const std::string& name : kind) ++counts[without_numbers(name)];
    for (const auto& [name, count] : counts) {
      if (name.find(".experts.*") != std::string::npos && count < experts) return false;
    }
    for (const std::set<std::string>& other : kinds) {
      if (other.size() > kind.size() && std::ranges::includes(other, kind)) return false;
    }
    if (std::ranges::any_of(kind, is_norm) && std::ranges::none_of(others, is_norm)) return false;
  }
  const Json& classes = member(config.json(), "architectures");
  const bool needs_head =
      member(config.json(), "tie_word_embeddings") == false &&
      (classes.is_null() || classes.dump().find("CausalLM") != std::string::npos);
  return std::ranges::any_of(others, is_embedding) &&
         (!needs_head || others.contains("lm_head.weight") || others.contains("embed_out.weight"));
}

}  // namespace restride::checkpoint
