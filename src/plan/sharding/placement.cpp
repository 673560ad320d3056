#include "restride/plan/placement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace restride {

std::string to_string(const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    if (shard->sizes.empty()) return fmt::format("Shard({})", shard->dim);
    return fmt::format("Shard({}, sizes=[{}])", shard->dim, fmt::join(shard->sizes, ", "));
  }
  if (const auto* strided = std::get_if<StridedShard>(&placement)) {
    return fmt::format("StridedShard({}, {})", strided->dim, strided->split_factor);
  }
  if (const auto* partial = std::get_if<Partial>(&placement)) {
    return fmt::format("Partial('{}')", to_string(partial->op));
  }
  return "Replicate()";
}

std::string to_string(const Placements& placements) {
  std::string text = "[";
  for (const Placement& placement : placements) {
    text += (&placement == placements.data() ? "" : ", ") + to_string(placement);
  }
  return text + "]";
}

}  // namespace restride
