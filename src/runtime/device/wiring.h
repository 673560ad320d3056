#pragma once

// Which devices can reach each other's memory, when they are simulated or mapped onto one GPU.

#include <array>
#include <cstdlib>

#include "core/text.h"
#include "restride/runtime/simulate.h"

namespace restride::runtime {

inline constexpr std::array<std::string_view, 4> kPeerAccessNames = {"all", "none", "ring", "line"};

/// The value of an environment variable, which may be empty.
inline PeerAccess parse_wiring(std::string_view variable, std::string_view value) {
  return value.empty() ? PeerAccess::kAll
                       : parse_choice<PeerAccess>(variable, value, kPeerAccessNames);
}

/// Whether two of `count` devices may use each other's memory.
inline bool are_wired(PeerAccess access, int64_t count, int device, int peer) {
  const int apart = std::abs(device - peer);
  return access == PeerAccess::kAll || (access != PeerAccess::kNone && apart == 1) ||
         (access == PeerAccess::kRing && apart == count - 1);
}

}  // namespace restride::runtime
