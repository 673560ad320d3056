#include "checkpoint/formats/file_names.h"

#include <algorithm>

namespace restride {
namespace {

/// Consumes `prefix` and the positive number after it.
bool take_number(std::string_view& text, std::string_view prefix, int64_t& number) {
  if (!text.starts_with(prefix)) return false;
  const size_t end = std::min(text.find_first_not_of("0123456789", prefix.size()), text.size());
  number = parse_int(text.substr(prefix.size(), end - prefix.size())).value_or(0);
  text.remove_prefix(end);
  return number > 0;
}

}  // namespace

std::string to_string(const NumberedName& name) {
  return (name.shard > 0 ? fmt::format("shard-{:05}-", name.shard) : "") +
         fmt::format("model-{:05}-of-{:05}.safetensors", name.part, name.parts);
}

std::optional<NumberedName> parse_numbered_name(const Path& path) {
  const std::string stem = path.stem();
  std::string_view text = stem;
  NumberedName name;
  const bool sharded = take_number(text, "shard-", name.shard);
  if (take_number(text, sharded ? "-model-" : "model-", name.part) &&
      take_number(text, "-of-", name.parts)) {
    return name;
  }
  return std::nullopt;
}

}  // namespace restride
