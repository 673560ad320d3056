#include "checkpoint/mapping/tp_rules.h"

#include <fnmatch.h>

#include <algorithm>

#include "checkpoint/models/tensor_name.h"

namespace restride::checkpoint {
namespace {

constexpr int64_t kMaxSegments = 4096;

/// A value that may be given once or as a list.
std::vector<Json> as_list(const Json& value) {
  return value.is_array() ? value.get<std::vector<Json>>() : std::vector<Json>{value};
}

bool is_count_or_key(const Json& value) {
  const std::vector<Json> options = as_list(value);
  return !options.empty() && std::ranges::all_of(options, [](const Json& option) {
    return option.is_string() || as_count(option) > 0;
  });
}

std::string unknown_key(const Json& object, std::initializer_list<std::string_view> known) {
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::find(known, key) == known.end()) return "has the unknown key " + quote(key);
  }
  return "";
}

std::string fault_in_segment(const Json& segment) {
  if (!is_count_or_key(member(segment, "heads")) ||
      (segment.contains("groups") && !is_count_or_key(segment["groups"]))) {
    return R"(needs "heads", and any "groups", to be a positive number or a key of config.json)";
  }
  if (segment.contains("replicate") && !segment["replicate"].is_boolean()) {
    return R"(needs "replicate" to be true or false)";
  }
  return unknown_key(segment, {"heads", "groups", "replicate"});
}

/// With the keys in the order in which people read them.
std::string rule_text(const Json& rule) {
  std::string text = R"({"match": )" + rule["match"].dump();
  for (const char* key : {"segments", "heads", "groups", "replicate", "dim"}) {
    if (rule.contains(key)) text += fmt::format(R"(, "{}": {})", key, rule[key].dump());
  }
  return text + "}";
}

}  // namespace

TpRules::TpRules(const Json& document, Path path) : path_(std::move(path)) {
  const Json& list = document.is_array() ? document : member(document, "rules");
  if (!list.is_array()) {
    bad_file(path_, R"(must hold {{"rules": [{{"match": "*.weight", "dim": 0}}, ...]}})");
  }
  for (const Json& rule : list) rules_.push_back(parse_rule(rule, rules_.size() + 1));
}

TpRules::Rule TpRules::parse_rule(const Json& json, size_t number) const {
  const auto require = [&](bool holds, std::string_view fault) {
    if (!holds) bad_file(path_, "rule {} {}: {}", number, fault, excerpt(json));
  };
  Rule rule;
  for (const Json& pattern : as_list(member(json, "match"))) {
    require(pattern.is_string(), R"(needs "match", a pattern or a list of them)");
    rule.patterns.push_back(pattern.get<std::string>());
  }
  std::string fault =
      unknown_key(json, {"match", "dim", "segments", "heads", "groups", "replicate"});
  require(fault.empty(), fault);
  const Json& dim = member(json, "dim");
  require(json.contains("dim") && (dim.is_null() || (dim.is_number_integer() &&
                                                     std::abs(dim.get<double>()) <= kMaxDims)),
          R"(needs "dim", a dimension, or null to replicate)");
  if (!dim.is_null()) rule.dim = dim.get<int64_t>();

  Json own_segment = json;
  for (const char* key : {"match", "dim", "segments"}) own_segment.erase(key);
  if (const Json& segments = member(json, "segments"); segments.is_array()) {
    require(own_segment.empty() && !segments.empty() && segments.size() <= kMaxSegments,
            R"(needs its heads either inside a list of "segments" or beside a number of them)");
    rule.segments = as_list(segments);
  } else {
    rule.equal_parts = segments.is_null() ? 1 : as_count(segments).value_or(0);
    require(1 <= rule.equal_parts && rule.equal_parts <= kMaxSegments,
            R"(needs "segments" to be a list, or a number from 1 to 4096)");
    if (!own_segment.empty()) rule.segments.assign(rule.equal_parts, own_segment);
  }
  for (const Json& segment : rule.segments) {
    fault = fault_in_segment(segment);
    require(fault.empty(), fault);
  }
  rule.text = rule_text(json);
  return rule;
}

std::optional<size_t> TpRules::find(std::string_view name) const {
  std::vector<std::string> forms;
  for (std::optional<std::string_view> rest = name; rest; rest = without_prefix(*rest)) {
    forms.emplace_back(*rest);
  }
  for (size_t i = 0; i < rules_.size(); ++i) {
    for (const std::string& pattern : rules_[i].patterns) {
      // A leading * already stands for any prefix.
      for (const std::string& form :
           std::span(forms).first(pattern.starts_with('*') ? 1 : forms.size())) {
        if (fnmatch(pattern.c_str(), form.c_str(), 0) == 0) return i;
      }
    }
  }
  return std::nullopt;
}

std::string TpRules::to_text(const std::set<size_t>& rules) const {
  std::string text;
  for (const size_t rule : rules) text += (text.empty() ? "" : ", ") + rules_[rule].text;
  return fmt::format(R"({{"rules": [{}]}})", text);
}

bool TpRules::counts_attention_heads(size_t rule) const {
  return std::ranges::any_of(rules_[rule].segments, [](const Json& segment) {
    const Json key = as_list(segment["heads"])[0];
    return key == "num_attention_heads" || key == "num_key_value_heads" || key == "n_head";
  });
}

int64_t TpRules::resolve(const Json& count, const std::string& tensor, const ModelConfig& config) {
  for (const Json& option : as_list(count)) {
    const Json* value = &option;
    if (option.is_string()) {
      value = &config.json();
      for (const std::string_view key : split(option.get_ref<const std::string&>(), '.')) {
        value = &member(*value, key);
      }
    }
    if (value->is_null()) continue;
    const int64_t result = as_count(*value).value_or(0);
    if (result == 0 || result > kMaxElements) {
      bad_file(config.path(), "{} is {}; it must be a positive whole number", excerpt(option),
               excerpt(*value));
    }
    return result;
  }
  bad_file(config.path(), "{} {}, which the rule for tensor {} needs",
           config.exists() ? "lacks" : "is missing, and so is", excerpt(count), quote(tensor));
}

std::optional<TpSplit> TpRules::split_of(size_t number, int64_t dim, const std::string& name,
                                         const Dims& shape, const ModelConfig& config) const {
  const Rule* const rule = &rules_[number];
  const auto refuse = [&](const std::string& fault) {
    bad_file(path_, "rule {} does not fit tensor {} of shape {}: {}", number + 1, quote(name),
             to_string(shape), fault);
  };
  if (dim < -shape.size() || dim >= shape.size())
    refuse(fmt::format("it has no dimension {}", dim));

  TpSplit result;
  result.dim = wrap_dim("rule", dim, shape.size());
  const int64_t extent = shape[result.dim];
  if (extent == 0) return std::nullopt;
  if (rule->segments.empty()) {
    if (extent % rule->equal_parts != 0) {
      refuse(fmt::format("{} does not divide into {} equal segments", extent, rule->equal_parts));
    }
    result.segments.assign(rule->equal_parts, {.heads = extent / rule->equal_parts});
    return result;
  }
  int64_t total_heads = 0;
  for (const Json& json : rule->segments) {
    const TpSplit::Segment segment{
        resolve(json["heads"], name, config),
        json.contains("groups") ? resolve(json["groups"], name, config) : 0,
        member(json, "replicate") == true};
    if (segment.groups > 0 && segment.heads % segment.groups != 0) {
      refuse(fmt::format("{} heads do not divide into {} groups", segment.heads, segment.groups));
    }
    total_heads = std::min(total_heads + segment.heads, kMaxElements + 1);
    result.segments.push_back(segment);
  }
  if (extent % total_heads != 0)
    refuse(fmt::format("{} does not divide into {} heads", extent, total_heads));
  result.head_size = extent / total_heads;
  return result;
}

}  // namespace restride::checkpoint
