#pragma once

// A rule that changes names or shapes. docs/reference/models.md has the format.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/formats/json.h"

namespace restride::checkpoint {

struct Edit {
  /// Each is beside its inverse.
  enum class Kind : uint8_t {
    kRename,
    kTranspose,
    kFuse,
    kSplit,
    kStack,
    kUnstack,
    kPad,
    kTrim,
    kAdd,
    kDrop
  };

  /// Nothing if the rule is of another sort. Throws a ValueError that says what the rule needs.
  static std::optional<Edit> parse(const Json& rule);
  /// Nothing for a drop, or a rule that goes one way. Throws if the rule lacks the sizes that its
  /// inverse needs.
  std::optional<Edit> inverse() const;
  std::string_view verb() const;

  Kind kind = Kind::kRename;
  /// "rule 3".
  std::string label{};
  std::vector<std::string> from{};
  std::vector<std::string> to{};
  int64_t dim = 0;
  int64_t other_dim = 1;
  /// The parts' proportions, or empty.
  std::vector<Json> sizes{};
  /// How many times the parts take turns. Null for once.
  Json groups{};
  /// Without padding, or null.
  Json size{};
  /// 0 if the rule has none.
  int64_t multiple = 0;
  double value = 0;
  /// A key that the config must have for it to apply, or null.
  Json condition{};
  /// It only brings another spelling into line, and has no inverse.
  bool is_one_way = false;
};

/// "has the unknown key 'x'", or "".
std::string unknown_key(const Json& object, std::initializer_list<std::string_view> known);
/// Nothing unless it is a number that can be one.
std::optional<int64_t> as_dim(const Json& value);

}  // namespace restride::checkpoint
