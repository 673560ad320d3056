#include "checkpoint/mapping/tp_rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

namespace restride {
namespace {

constexpr std::array kBuiltinRules = {
#include "builtin_rules.inc"
};

constexpr int64_t kMaxSegments = 4096;

constexpr std::string_view kHowToWriteRules =
    R"(Write rules in a JSON file and pass it with --rules, or use --to fsdp=N, which needs none:
  {"rules": [
    {"match": "*.q_proj.weight", "dim": 0, "heads": "num_attention_heads"},
    {"match": "*.o_proj.weight", "dim": 1, "heads": "num_attention_heads"},
    {"match": "*.gate_up_proj.weight", "dim": 0, "segments": 2},
    {"match": "*.down_proj.weight", "dim": 1}
  ]}
The first rule that matches a tensor's name cuts it along "dim"; other tensors are replicated.
"heads" is a number or a key of config.json. 'restride inspect SRC' lists the names.)";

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

Interval heads_of(const TpSplit::Segment& segment, int64_t ranks, int64_t rank) {
  const int64_t groups = segment.groups > 0 ? segment.groups : segment.heads;
  const int64_t per_group = segment.heads / groups;
  if (groups >= ranks || (segment.groups == 0 && !segment.replicate)) {
    const Interval mine = chunk(groups, ranks, rank);
    return {mine.begin * per_group, mine.end * per_group};
  }
  // Neighbouring ranks share a group: 2 groups on 5 ranks go to ranks {0, 1, 2} and {3, 4}.
  const int64_t group = rank * groups / ranks;
  const int64_t first = ceil_div(group * ranks, groups);
  const int64_t sharers = ceil_div((group + 1) * ranks, groups) - first;
  const Interval mine =
      segment.replicate ? Interval{0, per_group} : chunk(per_group, sharers, rank - first);
  return {group * per_group + mine.begin, group * per_group + mine.end};
}

}  // namespace

IndexSet TpSplit::indices(int64_t ranks, int64_t rank) const {
  IndexSet result;
  int64_t first_head = 0;
  for (const Segment& segment : segments) {
    const Interval heads = heads_of(segment, ranks, rank);
    result.append({(first_head + heads.begin) * head_size, (first_head + heads.end) * head_size});
    first_head += segment.heads;
  }
  return result;
}

TpRules::TpRules(const std::optional<Path>& rules_path, Path config_path)
    : rules_path_(rules_path.value_or(config_path)), config_path_(std::move(config_path)) {
  if (rules_path) {
    parse(read_json_file(*rules_path));
  } else {
    use_builtin_rules();
  }
}

const Json& TpRules::config() {
  if (!config_) config_ = read_config_file(config_path_);
  return *config_;
}

void TpRules::use_builtin_rules() {
  if (std::error_code ignored; !std::filesystem::exists(config_path_, ignored)) {
    bad_file(config_path_,
             "is missing, so the model and its tensor-parallel rules are unknown.\n{}",
             kHowToWriteRules);
  }
  if (!member(config(), "quantization_config").is_null()) {
    bad_file(config_path_,
             "describes a quantized model, whose scales the built-in tensor-parallel rules would "
             "not cut.\n{}",
             kHowToWriteRules);
  }
  const Json& model_type = member(config(), "model_type");
  std::string known;
  for (const char* text : kBuiltinRules) {
    const Json document = parse_json(text, "built-in rules", "it");
    for (const Json& type : document["model_types"]) {
      if (type == model_type) return parse(document);
      known += (known.empty() ? "" : ", ") + type.get<std::string>();
    }
  }
  bad_file(config_path_, "model_type {} has no built-in tensor-parallel rules (these do: {}).\n{}",
           excerpt(model_type), known, kHowToWriteRules);
}

void TpRules::parse(const Json& document) {
  const Json& list = document.is_array() ? document : member(document, "rules");
  if (!list.is_array()) {
    bad_file(rules_path_, R"(must hold {{"rules": [{{"match": "*.weight", "dim": 0}}, ...]}})");
  }
  for (const Json& rule : list) rules_.push_back(parse_rule(rule, rules_.size() + 1));
}

TpRules::Rule TpRules::parse_rule(const Json& json, size_t number) const {
  const auto require = [&](bool holds, std::string_view fault) {
    if (!holds) bad_file(rules_path_, "rule {} {}: {}", number, fault, excerpt(json));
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
  return rule;
}

int64_t TpRules::resolve(const Json& count, const std::string& tensor) {
  for (const Json& option : as_list(count)) {
    const Json* value = &option;
    if (option.is_string()) {
      value = &config();
      for (const std::string_view key : split(option.get_ref<const std::string&>(), '.')) {
        value = &member(*value, key);
      }
    }
    if (value->is_null()) continue;
    const int64_t result = as_count(*value).value_or(0);
    if (result == 0 || result > kMaxElements) {
      bad_file(config_path_, "{} is {}; it must be a positive whole number", excerpt(option),
               excerpt(*value));
    }
    return result;
  }
  bad_file(config_path_, "lacks {}, which the rule for tensor {} needs", excerpt(count),
           quote(tensor));
}

std::optional<TpSplit> TpRules::split_of(const std::string& name, const Dims& shape) {
  const auto rule = std::ranges::find_if(rules_, [&](const Rule& candidate) {
    return std::ranges::any_of(candidate.patterns, [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    });
  });
  const std::optional<int64_t> dim = rule == rules_.end() ? std::nullopt : rule->dim;
  if (!dim) return std::nullopt;
  const auto refuse = [&](const std::string& fault) {
    bad_file(rules_path_, "rule {} does not fit tensor {} of shape {}: {}",
             rule - rules_.begin() + 1, quote(name), to_string(shape), fault);
  };
  if (*dim < -shape.size() || *dim >= shape.size())
    refuse(fmt::format("it has no dimension {}", *dim));

  TpSplit result;
  result.dim = wrap_dim("rule", *dim, shape.size());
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
    const TpSplit::Segment segment{resolve(json["heads"], name),
                                   json.contains("groups") ? resolve(json["groups"], name) : 0,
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

}  // namespace restride
