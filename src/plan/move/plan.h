#pragma once

// The plan: what a backend runs in one launch.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/move/move.h"
#include "plan/move/scratch.h"

namespace restride::plan {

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

}  // namespace restride::plan
