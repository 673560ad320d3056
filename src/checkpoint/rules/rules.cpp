#include "checkpoint/rules/rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <ranges>

#include "checkpoint/models/families.h"
#include "checkpoint/models/tensor_name.h"

namespace restride::checkpoint {
namespace {

constexpr int64_t kMaxSegments = 4096;

void check_segment(const Json& segment) {
  RESTRIDE_CHECK(
      is_count(member(segment, "heads")) &&
          (!segment.contains("groups") || is_count(segment["groups"])),
      R"(needs "heads", and any "groups", to be a positive number or a key of config.json)");
  RESTRIDE_CHECK(!segment.contains("replicate") || segment["replicate"].is_boolean(),
                 R"(needs "replicate" to be true or false)");
  const std::string fault = unknown_key(segment, {"heads", "groups", "replicate"});
  RESTRIDE_CHECK(fault.empty(), "{}", fault);
}

/// With the keys in the order in which people read them.
std::string rule_text(const Json& rule) {
  std::string text = R"({"match": )" + rule["match"].dump();
  for (const char* key :
       {"shape", "segments", "heads", "groups", "replicate", "any_head_size", "dim"}) {
    if (rule.contains(key)) text += fmt::format(R"(, "{}": {})", key, rule[key].dump());
  }
  return text + "}";
}

void parse_cut(const Json& json, CutRule& rule) {
  const Json& dim = member(json, "dim");
  RESTRIDE_CHECK(json.contains("dim") && (dim.is_null() || as_dim(dim)),
                 R"(needs "dim", a dimension, or null to replicate)");
  rule.dim = as_dim(dim);
  rule.shape = member(json, "shape");
  RESTRIDE_CHECK(
      rule.shape.is_null() ||
          (rule.shape.is_array() &&
           std::ranges::all_of(rule.shape,
                               [](const Json& size) { return size.is_null() || is_count(size); })),
      R"(needs "shape" to list a number, a key of config.json or null for each size)");
  rule.has_any_head_size = member(json, "any_head_size") == true;

  Json own_segment = Json::object();
  for (const char* key : {"heads", "groups", "replicate"}) {
    if (json.contains(key)) own_segment[key] = json[key];
  }
  if (const Json& segments = member(json, "segments"); segments.is_array()) {
    RESTRIDE_CHECK(
        own_segment.empty() && !segments.empty() && segments.size() <= kMaxSegments,
        R"(needs its heads either inside a list of "segments" or beside a number of them)");
    rule.segments = as_list(segments);
  } else {
    rule.equal_parts = segments.is_null() ? 1 : as_count(segments).value_or(0);
    RESTRIDE_CHECK(1 <= rule.equal_parts && rule.equal_parts <= kMaxSegments,
                   R"(needs "segments" to be a list, or a number from 1 to 4096)");
    if (!own_segment.empty()) rule.segments.assign(rule.equal_parts, own_segment);
  }
  for (const Json& segment : rule.segments) {
    check_segment(segment);
    const Json key = as_list(segment["heads"])[0];
    rule.has_attention_heads = rule.has_attention_heads || key == "num_attention_heads" ||
                               key == "num_key_value_heads" || key == "n_head" ||
                               key == "num_heads";
  }
  rule.text = rule_text(json);
}

/// A name, and what is left of it without each of the keys that a trainer nests it under.
class NameForms {
 public:
  explicit NameForms(std::string_view name) {
    for (std::optional<std::string_view> rest = name; rest; rest = without_prefix(*rest)) {
      forms_.emplace_back(*rest);
    }
  }

  bool match(const std::vector<std::string>& patterns) const {
    return std::ranges::any_of(patterns, [&](const std::string& pattern) {
      // A leading * already stands for any prefix.
      return std::ranges::any_of(
          std::span(forms_).first(pattern.starts_with('*') ? 1 : forms_.size()),
          [&](const std::string& form) { return fnmatch(pattern.c_str(), form.c_str(), 0) == 0; });
    });
  }

 private:
  std::vector<std::string> forms_;
};

bool has_shape(const CutRule& rule, std::string_view name, const Dims* shape,
               const Counts& counts) {
  if (rule.shape.is_null() || shape == nullptr) return true;
  if (std::ssize(rule.shape) != shape->size()) return false;
  for (int d = 0; d < shape->size(); ++d) {
    const Json& size = rule.shape[d];
    if (size.is_null()) continue;
    const std::optional<int64_t> expected =
        size == "head_dim" ? counts.head_size(name) : counts.find(size, name, rule.is_built_in);
    if (expected != (*shape)[d]) return false;
  }
  return true;
}

}  // namespace

Rules::Rules(const Path& file, const ModelConfig& config) : path_(file), is_built_in_(false) {
  const Json document = read_json_file(file);
  add_document(document, config, /*is_built_in=*/false);
  leaves_cuts_open_ = cuts_.empty() && !(edits_.empty() && experts_.empty() && stages_.empty());
  if (const Json* own = rule_family_of(config.language_type()); own && leaves_cuts_open_) {
    add_document(*own, config, /*is_built_in=*/true);
  }
  add_document(*rule_family_named("placement"), config, /*is_built_in=*/true);
}

Rules::Rules(const Json& family, const ModelConfig& config)
    : path_(config.path()), is_built_in_(true) {
  add_document(family, config, /*is_built_in=*/true);
  add_document(*rule_family_named("placement"), config, /*is_built_in=*/true);
}

void Rules::refuse(const std::string& cause, std::string_view remedy) const {
  if (!is_built_in_) bad_file(path_, "{}{}{}", cause, remedy.empty() ? "" : "; ", remedy);
  bad_file(path_, "the built-in rules do not fit this model: {}{}", cause,
           edits_.empty() ? "; use --rules or --to fsdp=N" : "");
}

void Rules::add_document(const Json& document, const ModelConfig& config, bool is_built_in) {
  if (is_built_in && !families_.insert(&document).second) return;
  const Json& list = document.is_array() ? document : member(document, "rules");
  const Json& bases = member(document, "extends");
  if (!list.is_array() && (!list.is_null() || bases.is_null())) {
    bad_file(path_, R"(must hold {{"rules": [{{"match": "*.weight", "dim": 0}}, ...]}})");
  }
  // Its own rules match before those that it extends, and its own edits run after theirs.
  std::vector<Edit> earlier = std::exchange(edits_, {});
  for (size_t i = 0; i < list.size(); ++i) {
    const std::string of = is_built_in ? " of " + quote(document["name"].get<std::string>()) : "";
    add_rule(list[i], fmt::format("rule {}{}", i + 1, of), is_built_in);
  }
  const std::vector<Edit> own = std::exchange(edits_, std::move(earlier));
  for (const Json& base :
       bases.is_null() || bases == false ? std::vector<Json>() : as_list(bases)) {
    const Json name = base == true ? Json(config.language_type()) : base;
    const Json* const family =
        name.is_string() ? rule_family_named(name.get<std::string>()) : nullptr;
    if (family == nullptr) {
      bad_file(path_, "extends {}, which is no model type or family with built-in rules",
               excerpt(name));
    }
    add_document(*family, config, /*is_built_in=*/true);
  }
  edits_.insert(edits_.end(), own.begin(), own.end());
}

void Rules::add_rule(const Json& json, std::string label, bool is_built_in) try {
  if (std::optional<Edit> edit = Edit::parse(json)) {
    edit->label = label;
    return edits_.push_back(std::move(*edit));
  }
  CutRule rule{label, is_built_in};
  for (const Json& pattern : as_list(member(json, "match"))) {
    RESTRIDE_CHECK(pattern.is_string(), R"(needs "match", a pattern or a list of them)");
    rule.patterns.push_back(pattern.get<std::string>());
  }
  const std::string fault =
      unknown_key(json, {"match", "shape", "dim", "segments", "heads", "groups", "replicate",
                         "any_head_size", "experts", "stage"});
  RESTRIDE_CHECK(fault.empty(), "{}", fault);
  if (json.contains("experts")) {
    RESTRIDE_CHECK(json["experts"].is_boolean(), R"(needs "experts" to be true or false)");
    experts_.emplace_back(rule.patterns, json["experts"] == true);
  }
  if (json.contains("stage")) {
    constexpr std::array kStages = {"first", "last", "all"};
    const auto* const stage =
        std::ranges::find_if(kStages, [&](auto own) { return json["stage"] == own; });
    RESTRIDE_CHECK(stage != kStages.end(), R"(needs "stage" to be "first", "last" or "all")");
    stages_.emplace_back(rule.patterns, static_cast<Stage>(stage - kStages.begin()));
  }
  const size_t placing = json.count("experts") + json.count("stage");
  if (placing > 0 && json.size() == 1 + placing) return;
  parse_cut(json, rule);
  cuts_.push_back(std::move(rule));
} catch (const ValueError& error) {
  bad_file(path_, "{} {}: {}", label, error.what(), excerpt(json));
}

std::vector<Edit> Rules::inverse_edits() const {
  std::vector<Edit> inverses;
  for (const Edit& edit : std::views::reverse(edits_)) {
    try {
      if (std::optional<Edit> inverse = edit.inverse()) inverses.push_back(std::move(*inverse));
    } catch (const ValueError& error) {
      bad_file(path_, "{} {}", edit.label, error.what());
    }
  }
  return inverses;
}

const CutRule* Rules::find_cut(std::string_view name, const Dims* shape,
                               const Counts& counts) const {
  const NameForms forms(name);
  for (const CutRule& rule : cuts_) {
    if (rule.is_built_in) break;
    if (forms.match(rule.patterns) && has_shape(rule, name, shape, counts)) return &rule;
  }
  const auto [entry, is_new] = matching_.try_emplace(without_numbers(name));
  for (size_t i = 0; is_new && i < cuts_.size(); ++i) {
    if (cuts_[i].is_built_in && forms.match(cuts_[i].patterns)) entry->second.push_back(i);
  }
  for (const size_t i : entry->second) {
    if (has_shape(cuts_[i], name, shape, counts)) return &cuts_[i];
  }
  return nullptr;
}

bool Rules::is_of_experts(std::string_view name) const {
  const NameForms forms(name);
  const auto found =
      std::ranges::find_if(experts_, [&](const auto& rule) { return forms.match(rule.first); });
  return found != experts_.end() && found->second;
}

std::optional<Stage> Rules::find_stage(std::string_view name) const {
  const NameForms forms(name);
  const auto found =
      std::ranges::find_if(stages_, [&](const auto& rule) { return forms.match(rule.first); });
  return found != stages_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<TpSplit> Rules::split_of(const CutRule& rule, int64_t dim, const std::string& name,
                                       const Dims& shape, const Counts& counts) const {
  const auto require = [&]<class... Args>(bool holds, fmt::format_string<Args...> fault,
                                          Args&&... args) {
    if (holds) return;
    bad_file(path_, "{} does not fit tensor {} of shape {}: {}", rule.label, quote(name),
             to_string(shape), fmt::format(fault, std::forward<Args>(args)...));
  };
  require(-shape.size() <= dim && dim < shape.size(), "it has no dimension {}", dim);
  TpSplit result;
  result.dim = wrap_dim("rule", dim, shape.size());
  const int64_t extent = shape[result.dim];
  if (extent == 0) return std::nullopt;
  if (rule.segments.empty()) {
    require(extent % rule.equal_parts == 0, "{} does not divide into {} equal segments", extent,
            rule.equal_parts);
    result.segments.assign(rule.equal_parts, {.heads = extent / rule.equal_parts});
    return result;
  }
  int64_t total_heads = 0;
  for (const Json& json : rule.segments) {
    const TpSplit::Segment segment{
        counts.get(json["heads"], name, rule.is_built_in),
        json.contains("groups") ? counts.get(json["groups"], name, rule.is_built_in) : 0,
        member(json, "replicate") == true};
    require(segment.groups == 0 || segment.heads % segment.groups == 0,
            "{} heads do not divide into {} groups", segment.heads, segment.groups);
    total_heads = std::min(total_heads + segment.heads, kMaxElements + 1);
    result.segments.push_back(segment);
  }
  require(extent % total_heads == 0, "{} does not divide into {} heads", extent, total_heads);
  result.head_size = extent / total_heads;
  return result;
}

}  // namespace restride::checkpoint
