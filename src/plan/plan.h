#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/move.h"

namespace restride {

/// An immutable batch of canonical moves that may run in any order, or all at once: their
/// destinations are disjoint, and none writes what another reads.
class Plan {
 public:
  Plan() = default;
  /// Drops the empty moves.
  explicit Plan(std::vector<Move> moves);

  const std::vector<Move>& moves() const { return moves_; }
  int64_t bytes_written() const { return bytes_written_; }
  /// The memory that the plan itself takes.
  int64_t size_bytes() const;

 private:
  std::vector<Move> moves_;
  int64_t bytes_written_ = 0;
};

std::string to_string(const Plan& plan);

/// A plan in two steps that reads its endangered buffers before it writes anything.
struct StagedPlan {
  Plan to_scratch;
  Plan to_outputs;
  int64_t scratch_bytes = 0;
};

/// `endangered` has a flag per buffer. The scratch buffer takes the next number.
StagedPlan stage(const Plan& plan, const std::vector<bool>& endangered);

}  // namespace restride
