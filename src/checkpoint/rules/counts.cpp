#include "checkpoint/rules/counts.h"

#include <algorithm>

#include "checkpoint/models/families.h"
#include "checkpoint/models/tensor_name.h"
#include "core/arithmetic.h"

namespace restride::checkpoint {
namespace {

const Json& family_or_null(const ModelConfig& config) {
  const Json* const family = rule_family_of(config.language_type());
  return family != nullptr ? *family : member(config.json(), "");
}

const Json& item_of(const Json& list, int64_t index) {
  return list.is_array() && index < std::ssize(list) ? list[index] : member(list, "");
}

}  // namespace

std::vector<Json> as_list(const Json& value) {
  return value.is_array() ? value.get<std::vector<Json>>() : std::vector<Json>{value};
}

bool is_count(const Json& value) {
  const std::vector<Json> options = as_list(value);
  return !options.empty() && std::ranges::all_of(options, [](const Json& option) {
    return option.is_string() || as_count(option) > 0;
  });
}

Counts::Counts(const ModelConfig& config) : config_(config), family_(family_or_null(config)) {
  const Json& layers = member(config.language_model(), "per_layer_config");
  if (!layers.is_object()) return;
  for (const auto& [number, own] : layers.items()) {
    if (const std::optional<int64_t> layer = parse_int(number)) layer_configs_[*layer] = &own;
  }
}

std::optional<int64_t> Counts::checked(const std::string& key, const Json& value) const {
  if (value.is_null()) return std::nullopt;
  const int64_t result = as_count(value).value_or(0);
  if (result == 0 || result > kMaxElements) {
    bad_file(config_.path(), "{} is {}; it must be a positive whole number", excerpt(key),
             excerpt(value));
  }
  return result;
}

std::optional<int64_t> Counts::of_model(const std::string& key, bool of_language_model) const {
  std::array parts = {&config_.json(), &config_.language_model()};
  if (of_language_model) std::swap(parts[0], parts[1]);
  for (const Json* value : parts) {
    for (const std::string_view word : split(key, '.')) value = &member(*value, word);
    if (!value->is_null()) return checked(key, *value);
  }
  // A nested config leaves out what its class has by default.
  if (parts[0] == parts[1]) return std::nullopt;
  return checked(key, member(member(member(family_, "defaults"), config_.language_type()), key));
}

std::optional<int64_t> Counts::of_layer(const std::string& key, int64_t layer) const {
  if (const auto own = layer_configs_.find(layer); own != layer_configs_.end()) {
    if (const auto found = checked(key, member(*own->second, key))) return found;
  }
  const Json& model = config_.language_model();
  if (const auto found = checked(key, item_of(member(model, key + "_per_layer"), layer))) {
    return found;
  }
  const Json& type = item_of(member(model, "layer_types"), layer);
  if (!type.is_string()) return std::nullopt;
  const Json& other = member(member(member(family_, "layer_types"), type.get<std::string>()), key);
  return other.is_string() ? sum(other.get<std::string>(), std::nullopt, true) : std::nullopt;
}

std::optional<int64_t> Counts::sum(std::string_view keys, std::optional<int64_t> layer,
                                   bool of_language_model) const {
  int64_t total = 0;
  for (const std::string_view term : split(keys, '+')) {
    const std::string key(trim(term));
    std::optional<int64_t> value = layer ? of_layer(key, *layer) : std::nullopt;
    if (!value) value = of_model(key, of_language_model);
    if (!value) return std::nullopt;
    total = std::min(total + *value, kMaxElements);
  }
  return total;
}

std::optional<int64_t> Counts::find(const Json& count, std::string_view tensor,
                                    bool of_language_model) const {
  if (count.is_array()) {
    for (const Json& option : count) {
      if (const auto found = find(option, tensor, of_language_model)) return found;
    }
    return std::nullopt;
  }
  if (!count.is_string()) return checked("a rule's number", count);
  std::optional<int64_t> layer = parse_int(leaf_of(layer_of(tensor)));
  if (layer < 0) layer.reset();
  return sum(count.get_ref<const std::string&>(), layer, of_language_model);
}

int64_t Counts::get(const Json& count, std::string_view tensor, bool of_language_model) const {
  if (const std::optional<int64_t> found = find(count, tensor, of_language_model)) return *found;
  bad_file(config_.path(), "{} {}, which the rule for tensor {} needs{}",
           config_.exists() ? "lacks" : "is missing, and so is", excerpt(count), quote(tensor),
           config_.exists() ? "" : "; name one with --config");
}

std::optional<int64_t> Counts::head_size(std::string_view tensor) const {
  const auto given = [&](const char* key) {
    const Json& value = member(config_.language_model(), key);
    return value.is_null() || as_count(value) > 0 ? find(key, tensor) : std::nullopt;
  };
  if (const std::optional<int64_t> size = given("head_dim")) return size;
  if (const std::optional<int64_t> size = config_.head_size()) return size;
  const std::optional<int64_t> hidden = given("hidden_size");
  const std::optional<int64_t> heads = given("num_attention_heads");
  return hidden && heads && *hidden % *heads == 0 ? std::optional(*hidden / *heads) : std::nullopt;
}

}  // namespace restride::checkpoint
