#pragma once

// A hash that may be stored or sent to another process.

#include <cstdint>
#include <string_view>

namespace restride {

/// FNV-1a, which unlike std::hash is the same in every build. It guards against accidents only.
constexpr uint64_t hash_of(std::string_view bytes, uint64_t seed = 0) {
  uint64_t hash = seed ^ 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return hash;
}

}  // namespace restride
