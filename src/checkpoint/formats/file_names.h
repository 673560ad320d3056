#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/stores/file.h"

namespace restride {

inline constexpr const char* kSingleFileName = "model.safetensors";
inline constexpr const char* kIndexFileName = "model.safetensors.index.json";
inline constexpr const char* kConfigFileName = "config.json";

/// The numbers in "shard-00002-model-00001-of-00003.safetensors". All count from 1; `shard` is 0 in
/// a name without that prefix.
struct NumberedName {
  int64_t shard = 0;
  int64_t part = 1;
  int64_t parts = 1;
};

std::string to_string(const NumberedName& name);

/// Also takes what file managers make of a copy, such as "...-of-00003 (1).safetensors".
std::optional<NumberedName> parse_numbered_name(const Path& path);

}  // namespace restride
