#pragma once

// Parsing of names and sizes, and quoting of users' text in messages.

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace restride {

std::string to_lower(std::string_view text);
std::string_view trim(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);

inline bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}
/// Whether one of the shell patterns matches the whole of `text`.
bool matches_any(const std::string& text, std::initializer_list<const char*> patterns);

/// The whole of `text` as a decimal integer.
std::optional<int64_t> parse_int(std::string_view text);

/// "256MiB", "1.5 GB", "64m" or plain bytes. Single letters are binary units.
std::optional<int64_t> parse_size(std::string_view text);

/// The position of `name`, in any case, among `choices`. `what` names the argument in the error.
size_t find_choice(std::string_view what, std::string_view name,
                   std::span<const std::string_view> choices);

/// For an enum whose values are in the order of `choices`.
template <class Enum>
Enum parse_choice(std::string_view what, std::string_view name,
                  std::span<const std::string_view> choices) {
  return static_cast<Enum>(find_choice(what, name, choices));
}

/// Outside text for a one-line message: what a terminal would obey is escaped, and long text cut.
std::string escape(std::string_view text);
/// The same in quotes.
std::string quote(std::string_view text);
/// "'a', 'b' and 3 more".
std::string quote_some(std::span<const std::string> names, size_t most = 8);

}  // namespace restride
