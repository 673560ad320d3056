#include "checkpoint/rules/tp_split.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace restride::checkpoint {
namespace {

Interval heads_of(const TpSplit::Segment& segment, int64_t ranks, int64_t rank) {
  const int64_t groups = segment.units();
  const int64_t per_group = segment.heads / groups;
  if (groups >= ranks || (segment.groups == 0 && !segment.replicate)) {
    const Interval mine = chunk(ceil_div(groups, segment.together), ranks, rank);
    return {std::min(mine.begin * segment.together, groups) * per_group,
            std::min(mine.end * segment.together, groups) * per_group};
  }
  // Neighbouring ranks share a group: 2 groups on 5 ranks go to ranks {0, 1, 2} and {3, 4}.
  const int64_t group = rank * groups / ranks;
  const int64_t first = ceil_div(group * ranks, groups);
  const int64_t sharers = ceil_div((group + 1) * ranks, groups) - first;
  const Interval mine =
      segment.replicate ? Interval{0, per_group} : chunk(per_group, sharers, rank - first);
  return {group * per_group + mine.begin, group * per_group + mine.end};
}

}  // namespace

int64_t TpSplit::heads() const {
  int64_t total = 0;
  for (const Segment& segment : segments) total += segment.heads;
  return total;
}

plan::IndexSet TpSplit::indices(int64_t ranks, int64_t rank) const {
  plan::IndexSet result;
  int64_t first_head = 0;
  for (const Segment& segment : segments) {
    const Interval heads = heads_of(segment, ranks, rank);
    const auto index_of = [&](int64_t head) {
      const int64_t blocks = ceil_div((first_head + head) * head_size, ratio.values);
      return std::min(blocks * ratio.units, ratio.extent);
    };
    result.append({index_of(heads.begin), index_of(heads.end)});
    first_head += segment.heads;
  }
  return result;
}

bool TpSplit::is_aligned(int64_t ranks, int64_t block, bool even) const {
  int64_t first_head = 0;
  for (const Segment& segment : segments) {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const Interval own = heads_of(segment, ranks, rank);
      for (const int64_t head : {own.begin, own.end}) {
        const int64_t index = (first_head + head) * head_size;
        if (index % block != 0 && (even || index != extent())) return false;
      }
    }
    first_head += segment.heads;
  }
  return true;
}

bool TpSplit::is_even(int64_t ranks) const {
  return std::ranges::all_of(segments, [&](const Segment& segment) {
    if (segment.units() >= ranks) return segment.units() % (ranks * segment.together) == 0;
    return ranks % segment.units() == 0 && (segment.replicate || segment.heads % ranks == 0);
  });
}

}  // namespace restride::checkpoint
