#include "checkpoint/models/config.h"

namespace restride::checkpoint {

ModelConfig::ModelConfig(const Path& path)
    : ModelConfig(path, path_exists(path) ? read_json_text(path) : "") {}

ModelConfig::ModelConfig(Path path, std::string_view text) : path_(std::move(path)) {
  // A file with no object in it describes no model. It is copied like any other.
  if (text.find('{') != std::string::npos) json_ = parse_config(text, path_);
}

std::string ModelConfig::text(std::string_view key) const {
  const Json& value = member(json_, key);
  return value.is_string() ? value.get<std::string>() : "";
}

const Json& ModelConfig::language_model() const {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    if (member(json_, key).is_object()) return member(json_, key);
  }
  return json_;
}

std::string ModelConfig::language_type() const {
  const Json& type = member(language_model(), "model_type");
  return type.is_string() ? type.get<std::string>() : model_type();
}

bool ModelConfig::is_multimodal() const {
  return &language_model() != &json_ || member(json_, "vision_config").is_object() ||
         member(json_, "audio_config").is_object();
}

std::optional<bool> ModelConfig::ties_embeddings() const {
  for (const Json* part : {&json_, &language_model()}) {
    const Json& ties = member(*part, "tie_word_embeddings");
    if (ties.is_boolean()) return ties.get<bool>();
  }
  return std::nullopt;
}

std::optional<int64_t> ModelConfig::count(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    // Below 2^31, so that the product of two cannot overflow.
    const int64_t value = as_count(member(language_model(), key)).value_or(0);
    if (0 < value && value <= INT32_MAX) return value;
  }
  return std::nullopt;
}

std::optional<int64_t> ModelConfig::head_size() const {
  if (const std::optional<int64_t> given = count({"head_dim", "d_kv", "kv_channels"})) return given;
  if (!hidden_size() || !heads() || *hidden_size() % *heads() != 0) return std::nullopt;
  return *hidden_size() / *heads();
}

}  // namespace restride::checkpoint
