#include "core/text.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/check.h"

namespace restride {
namespace {

/// The character of three bytes that `text` starts with, or 0.
char32_t three_byte_character(std::string_view text) {
  const auto bits = [&](size_t i) { return static_cast<unsigned char>(text[i]); };
  if (text.size() < 3 || (bits(0) & 0xF0) != 0xE0) return 0;
  return (bits(0) & 0x0FU) << 12 | (bits(1) & 0x3FU) << 6 | (bits(2) & 0x3FU);
}

/// Those that reorder text, break a line or have no width.
bool is_format_character(char32_t c) {
  return (c >= 0x200B && c <= 0x200F) || (c >= 0x2028 && c <= 0x202E) ||
         (c >= 0x2060 && c <= 0x206F) || c == 0xFEFF;
}

}  // namespace

std::string to_lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (true) {
    const size_t end = text.find(separator);
    parts.push_back(text.substr(0, end));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + 1);
  }
}

bool matches_any(const std::string& text, std::initializer_list<const char*> patterns) {
  return std::ranges::any_of(
      patterns, [&](const char* pattern) { return fnmatch(pattern, text.c_str(), 0) == 0; });
}

std::optional<int64_t> parse_int(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return value;
}

std::optional<int64_t> parse_size(std::string_view text) {
  text = trim(text);
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc()) return std::nullopt;
  const std::string unit = to_lower(trim(std::string_view(end, text.end())));
  if (!unit.empty() && unit != "b") {
    const size_t power = std::string_view("kmgt").find(unit[0]);
    const std::string suffix = unit.substr(1);
    const bool binary = suffix.empty() || suffix == "i" || suffix == "ib";
    if (power == std::string_view::npos || (!binary && suffix != "b")) return std::nullopt;
    number *= std::pow(binary ? 1024.0 : 1000.0, static_cast<double>(power + 1));
  }
  if (std::isnan(number) || number < 0 || number >= 0x1p62) return std::nullopt;
  return static_cast<int64_t>(number);
}

size_t find_choice(std::string_view what, std::string_view name,
                   std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, to_lower(name));
  if (found != choices.end()) return found - choices.begin();
  std::string all;
  for (const std::string_view choice : choices) all += fmt::format(", {}", choice);
  fail("{} {} is not one of {}", what, quote(name), all.substr(2));
}

std::string escape(std::string_view text) {
  constexpr size_t kLongest = 400;
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool continues_character = (byte & 0xC0) == 0x80;
    if (i >= kLongest && !continues_character) {
      result += "...";
      break;
    }
    // Terminals also obey U+0080 to U+009F.
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte == 0xC2 && next >= 0x80 && next <= 0x9F) {
      result += fmt::format("\\x{:02x}", next);
      ++i;
    } else if (byte == 0xD8 && next == 0x9C) {  // the Arabic letter mark
      result += "\\u061c";
      ++i;
    } else if (const char32_t c = three_byte_character(text.substr(i)); is_format_character(c)) {
      result += fmt::format("\\u{:04x}", static_cast<uint32_t>(c));
      i += 2;
    } else if (byte < 0x20 || byte == 0x7F) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += text[i];
    }
  }
  return result;
}

std::string quote(std::string_view text) { return fmt::format("'{}'", escape(text)); }

std::string quote_some(std::span<const std::string> names, size_t most) {
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), most); ++i) {
    text += (i > 0 ? ", " : "") + quote(names[i]);
  }
  return names.size() > most ? fmt::format("{} and {} more", text, names.size() - most) : text;
}

}  // namespace restride
