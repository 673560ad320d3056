#include "checkpoint/models/families.h"

#include <algorithm>

#include "core/system/process_wide.h"

namespace restride::checkpoint {
namespace {

std::vector<Json> parse_all(std::initializer_list<const char*> texts) {
  std::vector<Json> documents;
  for (const char* text : texts) documents.push_back(parse_json(text, "built-in data", "it"));
  return documents;
}

/// transformers names a model by its type, and diffusers by its class.
bool lists_type(const Json& family, const Json& config) {
  const auto lists = [&](const char* list, const char* key) {
    const Json& names = member(family, list);
    return std::find(names.begin(), names.end(), member(config, key)) != names.end();
  };
  return lists("model_types", "model_type") || lists("classes", "_class_name");
}

}  // namespace

const std::vector<Json>& rule_families() {
  return process_wide([] {
    std::vector<Json> families;
    for (const Json& file : parse_all({
#include "builtin_rules.inc"
         })) {
      families.insert(families.end(), file.begin(), file.end());
    }
    return families;
  });
}

const Json* rule_family_of(const std::string& model_type, const Json& format) {
  const auto found = std::ranges::find_if(rule_families(), [&](const Json& family) {
    const Json& types = member(family, "model_types");
    return member(family, "format") == format &&
           std::find(types.begin(), types.end(), model_type) != types.end();
  });
  return found != rule_families().end() ? &*found : nullptr;
}

const Json* rule_family_named(const std::string& name) {
  const auto found = std::ranges::find_if(
      rule_families(), [&](const Json& family) { return member(family, "name") == name; });
  return found != rule_families().end() ? &*found : rule_family_of(name);
}

std::vector<std::string> kept_in_float32(const ModelConfig& config, DType dtype) {
  const std::vector<Json> documents = parse_all({
#include "builtin_float32.inc"
  });
  std::vector<std::string> parts;
  for (const Json& family : documents[0]) {
    const auto is_listed = [&](const Json& part) { return lists_type(family, part); };
    // A model is made of the models of its nested configs.
    if (!is_listed(config.json()) &&
        std::none_of(config.json().begin(), config.json().end(), is_listed)) {
      continue;
    }
    for (const Json& part : member(family, "always")) parts.push_back(part);
    if (dtype != DType::kFloat16) continue;
    for (const Json& part : member(family, "in_float16")) parts.push_back(part);
  }
  return parts;
}

}  // namespace restride::checkpoint
