#pragma once

#include <cstdint>
#include <optional>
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

/// Outside text for a one-line message: in quotes, control characters escaped, long text cut.
std::string quote(std::string_view text);

}  // namespace restride
