#pragma once

// Call signatures, which ranks compare so that a disagreement is an error and not a hang.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "distributed/transport/shm/segment.h"
#include "plan/schedule/exchange.h"

namespace restride::distributed {

/// What a rank takes a call to be, in words. Only their hashes travel, unless the ranks disagree.
struct Signature {
  /// The same on all ranks. None if the rank refuses before it knows them.
  std::vector<std::string> lines{};
  /// By peer, the shapes that go to it and that should come from it. For calls whose ranks know
  /// only their own.
  std::vector<std::string> sends{};
  std::vector<std::string> expects{};
  /// Why this rank cannot make the call.
  std::string refusal{};
  /// Its device has begun the call.
  bool is_enqueued = false;
  /// The program's line, if a checker wants it. The ranks need not agree on it.
  std::string line_of_call{};

  void add_shapes(const plan::Exchange& exchange, int size);
  Digest digest(int rank) const;
  int64_t size_bytes() const;

  std::string encode() const;
  static Signature decode(std::string_view text);
};

/// Names the ranks and values where the lines differ; empty if they do not.
std::string find_difference(std::span<const Signature> ranks);
/// That, or else a refusal, or a pair that disagrees on its shapes; and then each rank's line.
std::string explain_disagreement(std::span<const Signature> ranks);

}  // namespace restride::distributed
