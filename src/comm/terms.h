#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/segment.h"
#include "plan/exchange.h"

namespace restride {

/// What a rank takes a call to be, in words. Only their hashes travel, unless the ranks disagree.
struct Terms {
  /// The same on all ranks. None if the rank refuses before it knows them.
  std::vector<std::string> lines{};
  /// By peer, the shapes that go to it and that should come from it. For calls whose ranks know
  /// only their own.
  std::vector<std::string> sends{};
  std::vector<std::string> expects{};
  /// Why this rank cannot make the call.
  std::string refusal{};

  void add_streams(const Exchange& exchange, int size);
  Stamp stamp(int rank) const;
  int64_t size_bytes() const;

  std::string encode() const;
  static Terms decode(std::string_view text);
};

/// Names the ranks and values where the lines differ; empty if they do not.
std::string find_difference(std::span<const Terms> ranks);
/// For equal lines: a refusal, or a pair that disagrees on its stream.
std::string find_objection(std::span<const Terms> ranks);

}  // namespace restride
