#pragma once

// Patterns that carry parts of one name over to another.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace restride::checkpoint {

/// What a pattern's wildcards stood for, in order: any text for each *, and digits for each #.
struct Captures {
  std::vector<std::string> texts;
  std::vector<std::string> numbers;

  friend auto operator<=>(const Captures&, const Captures&) = default;
};

/// Each * takes as little as it can. "*.experts.#.*" takes "a.b", "7" and "w" from
/// "a.b.experts.7.w".
std::optional<Captures> capture(std::string_view pattern, std::string_view name);
std::string fill(std::string_view pattern, const Captures& captures);

}  // namespace restride::checkpoint
