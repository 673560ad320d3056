#include "checkpoint/rules/edit.h"

#include <algorithm>

#include "checkpoint/rules/counts.h"

namespace restride::checkpoint {
namespace {

using EditKind = Edit::Kind;

constexpr std::array<std::string_view, 10> kVerbs = {
    "rename", "transpose", "fuse", "split", "stack", "unstack", "pad", "trim", "add", "drop"};

std::vector<std::string> patterns_of(const Json& rule, std::string_view key) {
  std::vector<std::string> patterns;
  for (const Json& pattern : as_list(member(rule, key))) {
    if (pattern.is_string()) patterns.push_back(pattern.get<std::string>());
  }
  RESTRIDE_CHECK(!patterns.empty() && patterns.size() == as_list(member(rule, key)).size(),
                 R"(needs "{}" to be a pattern or a list of them)", key);
  return patterns;
}

void check_keys(const Json& rule, std::initializer_list<std::string_view> known) {
  const std::string fault = unknown_key(rule, known);
  RESTRIDE_CHECK(fault.empty(), "{}", fault);
}

/// `whole` is one name, and `parts` are those that it is made of.
void check_wildcards(const Edit& edit, const std::vector<std::string>& parts,
                     const std::vector<std::string>& whole) {
  const bool has_parts = edit.kind == EditKind::kFuse || edit.kind == EditKind::kSplit;
  RESTRIDE_CHECK(whole.size() == 1 && (has_parts ? parts.size() > 1 : parts.size() == 1),
                 "needs one pattern on {}",
                 has_parts ? "one side, and several on the other" : "each side");
  const int numbered = edit.kind == EditKind::kStack || edit.kind == EditKind::kUnstack ? 1 : 0;
  for (const std::string& part : parts) {
    RESTRIDE_CHECK(
        std::ranges::count(part, '*') == std::ranges::count(whole[0], '*') &&
            std::ranges::count(part, '#') == std::ranges::count(whole[0], '#') + numbered,
        "needs as many * and # on each side{}",
        numbered > 0 ? ", but for a last # that numbers the parts" : "");
    RESTRIDE_CHECK(std::ranges::count(parts, part) == 1, "has the part {} twice", quote(part));
  }
}

void parse_names(const Json& rule, Edit& edit) {
  const std::string_view verb = edit.verb();
  edit.from = patterns_of(rule, verb);
  switch (edit.kind) {
    case EditKind::kDrop:
      return check_keys(rule, {verb});
    case EditKind::kTranspose:
      return check_keys(rule, {verb, "dims"});
    case EditKind::kPad:
    case EditKind::kTrim:
      return check_keys(rule, {verb, "dim", "size", "multiple"});
    case EditKind::kAdd:
      check_keys(rule, {verb, "beside", "value"});
      edit.to = std::exchange(edit.from, patterns_of(rule, "beside"));
      for (const std::string& name : edit.to) check_wildcards(edit, {name}, edit.from);
      return;
    case EditKind::kRename:
      check_keys(rule, {verb, "to"});
      break;
    case EditKind::kStack:
    case EditKind::kUnstack:
      check_keys(rule, {verb, "to", "dim"});
      break;
    case EditKind::kFuse:
    case EditKind::kSplit:
      check_keys(rule, {verb, "to", "dim", "sizes", "groups"});
      break;
  }
  edit.to = patterns_of(rule, "to");
  const bool divides = edit.kind == EditKind::kSplit || edit.kind == EditKind::kUnstack;
  check_wildcards(edit, divides ? edit.to : edit.from, divides ? edit.from : edit.to);
}

void parse_numbers(const Json& rule, Edit& edit) {
  if (rule.contains("dim")) {
    RESTRIDE_CHECK(as_dim(rule["dim"]), R"(needs "dim" to be a dimension)");
    edit.dim = *as_dim(rule["dim"]);
  }
  if (edit.kind == EditKind::kTranspose) {
    const std::vector<Json> dims = as_list(rule.value("dims", Json{-2, -1}));
    RESTRIDE_CHECK(dims.size() == 2 && as_dim(dims[0]) && as_dim(dims[1]),
                   R"(needs "dims" to be two dimensions)");
    edit.dim = *as_dim(dims[0]);
    edit.other_dim = *as_dim(dims[1]);
  }
  if (rule.contains("sizes")) {
    edit.sizes = as_list(rule["sizes"]);
    RESTRIDE_CHECK(
        edit.sizes.size() == std::max(edit.from.size(), edit.to.size()) &&
            std::ranges::all_of(edit.sizes, is_count),
        R"(needs "sizes" to have a positive number or a key of config.json for each part)");
  }
  for (const char* key : {"groups", "size", "if"}) {
    RESTRIDE_CHECK(!rule.contains(key) || is_count(rule[key]),
                   R"(needs "{}" to be a positive number or a key of config.json)", key);
  }
  edit.groups = member(rule, "groups");
  edit.condition = member(rule, "if");
  edit.size = member(rule, "size");
  edit.multiple = as_count(member(rule, "multiple")).value_or(0);
  constexpr int64_t kLargestMultiple = 1 << 20;
  RESTRIDE_CHECK((edit.kind != EditKind::kPad && !rule.contains("multiple")) ||
                     (0 < edit.multiple && edit.multiple <= kLargestMultiple),
                 R"(needs "multiple", a number from 1 to {})", kLargestMultiple);
  RESTRIDE_CHECK(edit.kind != EditKind::kTrim || !edit.size.is_null(), R"(needs "size")");
  if (edit.kind == EditKind::kAdd) {
    RESTRIDE_CHECK(member(rule, "value").is_number(), R"(needs "value", a number)");
    edit.value = rule["value"].get<double>();
  }
}

}  // namespace

std::string unknown_key(const Json& object, std::initializer_list<std::string_view> known) {
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::find(known, key) == known.end()) return "has the unknown key " + quote(key);
  }
  return "";
}

std::optional<int64_t> as_dim(const Json& value) {
  if (!value.is_number_integer() || std::abs(value.get<double>()) > kMaxDims) return std::nullopt;
  return value.get<int64_t>();
}

std::string_view Edit::verb() const { return kVerbs.at(static_cast<size_t>(kind)); }

std::optional<Edit> Edit::parse(const Json& rule) {
  const auto* const verb =
      std::ranges::find_if(kVerbs, [&](std::string_view own) { return rule.contains(own); });
  if (verb == kVerbs.end()) return std::nullopt;
  Edit edit{static_cast<Kind>(verb - kVerbs.begin())};
  Json rest = rule;
  rest.erase("invert");
  rest.erase("if");
  RESTRIDE_CHECK(!rule.contains("invert") || rule["invert"].is_boolean(),
                 R"(needs "invert" to be true or false)");
  edit.is_one_way = member(rule, "invert") == false;
  parse_names(rest, edit);
  parse_numbers(rule, edit);
  return edit;
}

std::optional<Edit> Edit::inverse() const {
  if (kind == Kind::kDrop || is_one_way) return std::nullopt;
  RESTRIDE_CHECK(kind != Kind::kFuse || !sizes.empty(), R"(needs "sizes" to be inverted)");
  RESTRIDE_CHECK(kind != Kind::kPad || !size.is_null(), R"(needs "size" to be inverted)");
  RESTRIDE_CHECK(kind != Kind::kTrim || multiple > 0, R"(needs "multiple" to be inverted)");
  Edit other = *this;
  if (!to.empty()) std::swap(other.from, other.to);
  if (kind != Kind::kRename && kind != Kind::kTranspose) {
    other.kind = static_cast<Kind>(static_cast<int>(kind) ^ 1);
  }
  if (kind == Kind::kAdd) {
    for (std::string& pattern : other.from) std::ranges::replace(pattern, '#', '*');
  }
  return other;
}

}  // namespace restride::checkpoint
