#pragma once

// Inputs that share memory with outputs are read into scratch memory before anything is written.

#include <map>
#include <span>
#include <vector>

#include "plan/move/plan.h"

namespace restride::plan {

class Staging {
 public:
  /// `endangered` has a flag for each input that may be overwritten, or is empty.
  Staging(const std::vector<bool>& endangered, ScratchSpace& space)
      : endangered_(endangered), space_(space) {}

  bool is_endangered(const Operand& source) const;
  /// Has `move` computed in scratch memory at `place`, and says where.
  Operand compute_first(const Move& move, Place place);
  /// `source` itself if it is safe, and else its copy, which all reads of that box share.
  Operand read_first(const Dims& shape, const Operand& source, Place place);

  /// It runs before all else.
  Plan first_plan() const { return Plan(moves_); }

 private:
  const std::vector<bool>& endangered_;
  ScratchSpace& space_;
  std::vector<Move> moves_;
  std::map<std::vector<int64_t>, Operand> copies_;
};

struct StagedPlan {
  Plan to_scratch;
  Plan to_outputs;
  std::vector<ScratchBuffer> scratch;
};

/// `endangered` and `places` have an entry per buffer. Each result waits in scratch memory at its
/// destination's place.
StagedPlan stage(const Plan& plan, const std::vector<bool>& endangered,
                 std::span<const Place> places);

}  // namespace restride::plan
