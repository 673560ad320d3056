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
    /// So many units stay together, to fill whole blocks of a quantized weight.
    int64_t together = 1;

    /// What the ranks divide among them.
    int64_t units() const { return groups > 0 ? groups : heads; }
    friend auto operator<=>(const Segment&, const Segment&) = default;
  };
  /// For a weight's scales and packed codes: `units` of their `extent` indices go with each
  /// `values` of the weight's.
  struct Ratio {
    int64_t values = 1;
    int64_t units = 1;
    int64_t extent = INT64_MAX;

    friend auto operator<=>(const Ratio&, const Ratio&) = default;
  };

  int dim = 0;
  int64_t head_size = 1;
  std::vector<Segment> segments;
  Ratio ratio{};

  int64_t heads() const;
  int64_t extent() const { return heads() * head_size; }
  /// The indices of `dim` that `rank` holds: its share of each segment.
  plan::IndexSet indices(int64_t ranks, int64_t rank) const;
  /// Whether every cut is at a multiple of `block`, and with `even` the end too.
  bool is_aligned(int64_t ranks, int64_t block, bool even) const;
  /// Whether all ranks get as much of each segment.
  bool is_even(int64_t ranks) const;

  friend auto operator<=>(const TpSplit&, const TpSplit&) = default;
};

/// By name, for the tensors that are cut.
using TpSplits = std::map<std::string, TpSplit>;

}  // namespace restride::checkpoint
