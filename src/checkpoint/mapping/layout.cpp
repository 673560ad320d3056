#include "checkpoint/mapping/layout.h"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/formats/shard_metadata.h"

namespace restride::checkpoint {
namespace {

constexpr std::array<std::pair<std::string_view, int64_t TargetLayout::*>, 4> kLayoutAxes = {{
    {"pp", &TargetLayout::pp},
    {"fsdp", &TargetLayout::fsdp},
    {"ep", &TargetLayout::ep},
    {"tp", &TargetLayout::tp},
}};

}  // namespace

TargetLayout::Place TargetLayout::place_of(int64_t rank) const {
  const int64_t own_ep = has_experts_on_tp ? 1 : ep;
  return {rank / (tp * own_ep * fsdp), rank / (tp * own_ep) % fsdp,
          has_experts_on_tp ? rank % tp : rank / tp % ep, rank % tp};
}

TargetLayout parse_target_layout(std::string_view text, bool for_vllm) {
  const std::string lowered = to_lower(trim(text));
  TargetLayout layout{.sharded = for_vllm || lowered != "full"};
  if (lowered == "full") return layout;
  std::set<std::string_view> seen;
  int64_t ranks = 1;
  for (const std::string_view term : split(lowered, ',')) {
    const std::vector<std::string_view> sides = split(term, '=');
    const auto* const axis =
        std::ranges::find(kLayoutAxes, trim(sides[0]), [](const auto& own) { return own.first; });
    const int64_t size = sides.size() == 2 ? parse_int(trim(sides[1])).value_or(0) : 0;
    RESTRIDE_CHECK(axis != kLayoutAxes.end() && size > 0 && seen.insert(axis->first).second,
                   "--to {} is not full, or some of pp=N, fsdp=N, ep=N and tp=N joined by commas, "
                   "each with N at least 1",
                   quote(text));
    RESTRIDE_CHECK(size <= kMaxRanks / ranks, "--to {} has too many ranks; the limit is {}",
                   quote(text), kMaxRanks);
    ranks *= layout.*axis->second = size;
  }
  if (!for_vllm) return layout;
  RESTRIDE_CHECK(layout.fsdp == 1 && (layout.ep == 1 || layout.tp == 1 || layout.ep == layout.tp),
                 "--to {} is no layout of vLLM's, which has no fsdp, and divides the experts among "
                 "its tp ranks; give pp=N, and tp=M or ep=M",
                 quote(text));
  layout.has_experts_on_tp = layout.ep > 1;
  layout.tp = std::max(layout.tp, layout.ep);
  return layout;
}

std::string to_string(const TargetLayout& layout) {
  if (!layout.sharded) return "full";
  std::string text;
  for (const auto& [name, axis] : kLayoutAxes) {
    if (layout.*axis > 1)
      text += fmt::format("{}{}={}", text.empty() ? "" : ",", name, layout.*axis);
  }
  return text.empty() ? "fsdp=1" : text;
}

}  // namespace restride::checkpoint
