#pragma once

// The numbers in rules, which may come from the model's config.

#include "checkpoint/models/config.h"

namespace restride::checkpoint {

/// A value that may be given once or as a list.
std::vector<Json> as_list(const Json& value);
/// A positive number, keys of the config joined by +, or a list of those of which the first that is
/// present counts.
bool is_count(const Json& value);

class Counts {
 public:
  explicit Counts(const ModelConfig& config);

  const ModelConfig& config() const { return config_; }
  /// Nothing if the config lacks it. The tensor's layer may have numbers of its own. A multimodal
  /// config may have a key twice; `of_language_model` prefers the nested one.
  std::optional<int64_t> find(const Json& count, std::string_view tensor,
                              bool of_language_model = true) const;
  /// Refuses if the config lacks it.
  int64_t get(const Json& count, std::string_view tensor, bool of_language_model = true) const;
  std::optional<int64_t> head_size(std::string_view tensor) const;

 private:
  std::optional<int64_t> sum(std::string_view keys, std::optional<int64_t> layer,
                             bool of_language_model) const;
  std::optional<int64_t> of_layer(const std::string& key, int64_t layer) const;
  std::optional<int64_t> of_model(const std::string& key, bool of_language_model) const;
  std::optional<int64_t> checked(const std::string& key, const Json& value) const;

  const ModelConfig& config_;
  const Json& family_;
  std::map<int64_t, const Json*> layer_configs_;
};

}  // namespace restride::checkpoint
