#include "checkpoint/mapping/tp_split.h"

#include "core/arithmetic.h"

namespace restride::checkpoint {
namespace {

Interval heads_of(const TpSplit::Segment& segment, int64_t ranks, int64_t rank) {
  const int64_t groups = segment.groups > 0 ? segment.groups : segment.heads;
  const int64_t per_group = segment.heads / groups;
  if (groups >= ranks || (segment.groups == 0 && !segment.replicate)) {
    const Interval mine = chunk(groups, ranks, rank);
    return {mine.begin * per_group, mine.end * per_group};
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
    result.append({(first_head + heads.begin) * head_size, (first_head + heads.end) * head_size});
    first_head += segment.heads;
  }
  return result;
}

}  // namespace restride::checkpoint
