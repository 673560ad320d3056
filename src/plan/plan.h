#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/move.h"
#include "plan/scratch.h"

namespace restride {

/// The bytes of the whole op, for a plan that is one small step of it.
struct Context {
  int64_t bytes_read = 0;
  /// Those that are not read again soon.
  int64_t bytes_written = 0;
};

/// An immutable batch of canonical moves that may run in any order, or all at once: their
/// destinations are disjoint, and none writes what another reads.
class Plan {
 public:
  Plan() = default;
  /// Drops the empty moves.
  explicit Plan(std::vector<Move> moves, std::optional<Context> context = std::nullopt);

  const std::vector<Move>& moves() const { return moves_; }
  int64_t bytes_written() const { return bytes_written_; }
  const std::optional<Context>& context() const { return context_; }
  /// The memory that the plan itself takes.
  int64_t size_bytes() const;

 private:
  std::vector<Move> moves_;
  int64_t bytes_written_ = 0;
  std::optional<Context> context_;
};

std::string to_string(const Plan& plan);

/// A plan in two steps that reads its endangered buffers before it writes anything.
struct StagedPlan {
  Plan to_scratch;
  Plan to_outputs;
  std::vector<ScratchBuffer> scratch;
};

/// `endangered` and `places` have an entry per buffer. Each result waits in scratch memory at its
/// destination's place.
StagedPlan stage(const Plan& plan, const std::vector<bool>& endangered,
                 std::span<const Place> places);

}  // namespace restride
