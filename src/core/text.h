#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace restride {

std::string to_lower(std::string_view text);
std::string_view trim(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);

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

/// Outside text for a one-line message: control characters escaped, long text cut.
std::string escape(std::string_view text);
/// The same in quotes.
std::string quote(std::string_view text);

}  // namespace restride
