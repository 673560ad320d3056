#pragma once

// What `--to` asks for.

#include <cstdint>
#include <string>
#include <string_view>

namespace restride::checkpoint {

/// Ranks form a (pp, fsdp, ep, tp) mesh, so tp is the inner axis.
struct TargetLayout {
  /// A rank's index along each axis.
  struct Place {
    int64_t pp;
    int64_t fsdp;
    int64_t ep;
    int64_t tp;
  };

  bool sharded = false;
  int64_t pp = 1;
  int64_t fsdp = 1;
  int64_t ep = 1;
  int64_t tp = 1;
  /// vLLM's form: ep is no axis. The tp ranks each hold whole experts, in place of a part of all.
  bool has_experts_on_tp = false;

  int64_t num_ranks() const { return pp * fsdp * (has_experts_on_tp ? 1 : ep) * tp; }
  Place place_of(int64_t rank) const;
};

/// "full", or any of pp=N, fsdp=N, ep=N and tp=N, in any order and case, with any spaces.
TargetLayout parse_target_layout(std::string_view text, bool for_vllm = false);
std::string to_string(const TargetLayout& layout);

}  // namespace restride::checkpoint
