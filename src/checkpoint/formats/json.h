#pragma once

// Reads JSON that nobody has vouched for, within limits.

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "checkpoint/stores/file.h"
#include "restride/core/dims.h"

namespace restride::checkpoint {

using Json = nlohmann::json;

/// safetensors' own limit for a header, applied to all JSON that we read.
inline constexpr int64_t kMaxJsonBytes = 100'000'000;

/// Parses a header or other machine-written JSON. Refuses duplicate keys, deep nesting and vast
/// lists. Errors name `path` and `what` part of it.
Json parse_json(std::string_view text, const Path& path, std::string_view what);

/// The bytes of a JSON file, which is UTF-8 with a byte-order mark or without.
std::string read_json_text(const Path& path);
Json read_json_file(const Path& path);

/// A config.json, as Python reads it: the last of duplicate keys wins, and NaN and Infinity pass,
/// as null.
Json parse_config(std::string_view text, const Path& path);

/// The member `key`, or null if there is none or `value` is no object.
const Json& member(const Json& value, std::string_view key);

/// An integer from 0 to 2^62.
std::optional<int64_t> as_count(const Json& value);
/// A list of up to 16 of those.
std::optional<Dims> as_dims(const Json& value);

Json to_json(const Dims& dims);
/// For messages: safe in a terminal, and cut if long.
std::string excerpt(const Json& value);

}  // namespace restride::checkpoint
