#pragma once

// What the tensor-parallel rules decide for each tensor.

#include <map>
#include <string>
#include <vector>

#include "plan/sharding/region.h"

namespace restride::checkpoint {

/// How one tensor is cut among tensor-parallel ranks.
struct TpSplit {
  /// Consecutive heads of one kind, such as the queries of a fused QKV weight.
  struct Segment {
    int64_t heads = 1;
    /// The key/value heads that these heads share evenly, and stay with. 0 if there are none.
    int64_t groups = 0;
    /// With fewer heads than ranks, ranks get copies rather than nothing.
    bool replicate = false;
  };

  int dim = 0;
  int64_t head_size = 1;
  std::vector<Segment> segments;

  int64_t heads() const;
  int64_t extent() const { return heads() * head_size; }
  /// The indices of `dim` that `rank` holds: its share of each segment.
  plan::IndexSet indices(int64_t ranks, int64_t rank) const;
};

/// By name, for the tensors that are cut.
using TpSplits = std::map<std::string, TpSplit>;

}  // namespace restride::checkpoint
