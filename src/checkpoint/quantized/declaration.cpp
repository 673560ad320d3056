#include "checkpoint/quantized/declaration.h"

namespace restride::checkpoint {
namespace {

void collect_blocks(const Json& json, std::vector<std::array<int64_t, 2>>& blocks) {
  if (!json.is_object()) return;
  for (const auto& [key, value] : json.items()) {
    const Dims sides = as_dims(value).value_or(Dims());
    if (is_one_of(key, {"weight_block_size", "block_structure"}) && sides.size() == 2 &&
        sides[0] > 0 && sides[1] > 0) {
      blocks.push_back({sides[0], sides[1]});
    }
    if (is_one_of(key, {"group_size", "q_group_size"}) && as_count(value) > 0) {
      blocks.push_back({1, value.get<int64_t>()});
    }
    if (!key.ends_with("activations")) collect_blocks(value, blocks);
  }
}

}  // namespace

QuantizationDeclaration::QuantizationDeclaration(const ModelConfig& config) {
  for (const char* key : kQuantizationKeys) {
    for (const Json* part : {&config.json(), &config.language_model()}) {
      if (file || !member(*part, key).is_object()) continue;
      file = config.path();
      json = member(*part, key);
    }
  }
  for (const char* name : kQuantizationFiles) {
    const Path path = config.path().parent_path() / name;
    if (file || !path_exists(path)) continue;
    file = path;
    json = ModelConfig(path).json();
  }
  collect_blocks(json, blocks);
}

std::string QuantizationDeclaration::text(std::string_view key) const {
  const Json& value = member(json, key);
  return value.is_string() ? to_lower(value.get<std::string>()) : "";
}

}  // namespace restride::checkpoint
