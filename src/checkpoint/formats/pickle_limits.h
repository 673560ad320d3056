#pragma once

// Bounds what Python's Unpickler will spend on a pickle. That has no limits of its own: a few bytes
// can make it allocate gigabytes, hash one key for years, or overflow the stack. This builds
// nothing, and leaves to the Unpickler what is merely malformed.

#include <cstdint>
#include <optional>
#include <string_view>

namespace restride::checkpoint {

/// The size of the pickle at the start of `bytes`, or nothing if they end before it does. Throws a
/// ValueError that says which limit it breaks.
std::optional<int64_t> check_pickle(std::string_view bytes);

}  // namespace restride::checkpoint
