#include "checkpoint/rules/name_pattern.h"

#include <algorithm>
#include <set>

namespace restride::checkpoint {
namespace {

struct NameMatcher {
  bool matches(std::string_view pattern, std::string_view name) {
    const size_t wildcard = std::min(pattern.find_first_of("*#"), pattern.size());
    if (!name.starts_with(pattern.substr(0, wildcard))) return false;
    pattern.remove_prefix(wildcard);
    name.remove_prefix(wildcard);
    if (pattern.empty()) return name.empty();
    if (pattern[0] == '#') {
      const size_t digits = std::min(name.find_first_not_of("0123456789"), name.size());
      return digits > 0 && takes(digits, captures.numbers, pattern, name);
    }
    const std::string_view next = pattern.substr(1, pattern.find_first_of("*#", 1) - 1);
    if (pattern.size() == 1) return takes(name.size(), captures.texts, pattern, name);
    for (size_t at = name.find(next); at != std::string::npos; at = name.find(next, at + 1)) {
      if (!tried.emplace(pattern.size(), name.size() - at).second) return false;
      if (takes(at, captures.texts, pattern, name)) return true;
    }
    return false;
  }

  /// The later wildcards have been recorded by the time that this one is.
  bool takes(size_t size, std::vector<std::string>& list, std::string_view pattern,
             std::string_view name) {
    if (!matches(pattern.substr(1), name.substr(size))) return false;
    list.emplace(list.begin(), name.substr(0, size));
    return true;
  }

  Captures captures;
  /// Where a * has ended before, by what was left of both. It failed there and at every later end.
  std::set<std::pair<size_t, size_t>> tried;
};

}  // namespace

std::optional<Captures> capture(std::string_view pattern, std::string_view name) {
  NameMatcher matcher;
  return matcher.matches(pattern, name) ? std::optional(std::move(matcher.captures)) : std::nullopt;
}

std::string fill(std::string_view pattern, const Captures& captures) {
  std::string name;
  size_t texts = 0;
  size_t numbers = 0;
  for (const char c : pattern) {
    if (c == '*') {
      name += captures.texts.at(texts++);
    } else if (c == '#') {
      name += captures.numbers.at(numbers++);
    } else {
      name += c;
    }
  }
  return name;
}

}  // namespace restride::checkpoint
