#pragma once

// What a model's config says, such as its number of heads.

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/formats/json.h"

namespace restride::checkpoint {

/// A folder's config.json. One that is absent answers nothing.
class ModelConfig {
 public:
  explicit ModelConfig(const Path& path);
  /// One that is in no file. Errors name `path`.
  ModelConfig(Path path, std::string_view text);

  const Path& path() const { return path_; }
  bool exists() const { return !json_.is_null(); }
  const Json& json() const { return json_; }
  /// A top-level string, or "".
  std::string text(std::string_view key) const;
  std::string model_type() const { return text("model_type"); }

  /// The language model's part, which a vision-language model nests.
  const Json& language_model() const;
  /// That part's model_type, or else the model's.
  std::string language_type() const;
  /// Whether it nests the config of a language model or of a tower.
  bool is_multimodal() const;
  /// Whether the head uses the embeddings. Nothing if it does not say.
  std::optional<bool> ties_embeddings() const;
  /// The first of its `keys` that is a positive whole number.
  std::optional<int64_t> count(std::initializer_list<std::string_view> keys) const;
  std::optional<int64_t> hidden_size() const { return count({"hidden_size", "n_embd", "d_model"}); }
  std::optional<int64_t> heads() const { return count({"num_attention_heads", "n_head"}); }
  std::optional<int64_t> head_size() const;
  std::optional<int64_t> layers() const { return count({"num_hidden_layers", "n_layer"}); }
  std::optional<int64_t> experts() const {
    return count({"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"});
  }

 private:
  Path path_;
  Json json_;
};

}  // namespace restride::checkpoint
