#include "backends/cpu/program.h"

#include <algorithm>

#include "runtime/thread_pool.h"

namespace restride::cpu {

CpuProgram::CpuProgram(const Plan& plan, const Options& options)
    : starts_{0}, grain_bytes_(options.grain_bytes) {
  const int64_t written = plan.bytes_written();
  const Traffic traffic{.streams = written >= options.streaming_bytes,
                        .prefetches = written >= options.prefetching_bytes};
  if (traffic.streams) fence_ = options.kernels->fence;
  const SweepLimits limits{.narrow_bytes = written >= options.search_bytes ? kKiB : 0,
                           .max_row_bytes = options.max_tile_bytes};
  for (const Sweep& sweep : group_into_sweeps(plan, limits)) {
    const Job& job = jobs_.emplace_back(sweep, options, traffic);
    starts_.push_back(starts_.back() + job.num_tiles() * job.tile_cost());
  }
}

void CpuProgram::run(std::span<std::byte* const> addresses) const {
  // A range of the axis owns the tiles that start in it.
  parallel_for(starts_.back(), grain_bytes_, [&](int64_t begin, int64_t end) {
    auto i = static_cast<size_t>(std::ranges::upper_bound(starts_, begin) - starts_.begin() - 1);
    for (; i < jobs_.size() && starts_[i] < end; ++i) {
      const Job& job = jobs_[i];
      const int64_t first = begin <= starts_[i] ? 0 : ceil_div(begin - starts_[i], job.tile_cost());
      const int64_t last =
          end >= starts_[i + 1] ? job.num_tiles() : ceil_div(end - starts_[i], job.tile_cost());
      if (first < last) job.run(addresses, first, last);
    }
    if (fence_ != nullptr) fence_();
  });
}

std::string CpuProgram::describe() const {
  std::string text;
  for (const Job& job : jobs_) text += job.describe() + "\n";
  return text;
}

int64_t CpuProgram::size_bytes() const {
  int64_t bytes = sizeof(CpuProgram);
  for (const Job& job : jobs_) bytes += job.size_bytes();
  return bytes;
}

}  // namespace restride::cpu
