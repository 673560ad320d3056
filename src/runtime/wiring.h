#pragma once

#include <array>
#include <cstdlib>

#include "restride/runtime/simulate.h"

namespace restride {

inline constexpr std::array<std::string_view, 4> kPeerAccessNames = {"all", "none", "ring", "line"};

/// Whether two of `count` devices may use each other's memory.
inline bool are_wired(PeerAccess access, int64_t count, int device, int peer) {
  const int apart = std::abs(device - peer);
  return access == PeerAccess::kAll || (access != PeerAccess::kNone && apart == 1) ||
         (access == PeerAccess::kRing && apart == count - 1);
}

}  // namespace restride
