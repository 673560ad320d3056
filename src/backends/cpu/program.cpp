#include "backends/cpu/program.h"

#include <algorithm>

#include "runtime/thread_pool.h"

namespace restride::cpu {

CpuProgram::CpuProgram(const Plan& plan, const Options& options)
    : starts_{0}, grain_bytes_(options.grain_bytes), kernels_(options.kernels) {
  const int64_t written = plan.bytes_written();
  const Traffic traffic{.streams = written >= options.streaming_bytes,
                        .prefetches = written >= options.prefetching_bytes};
  const SweepLimits limits{.narrow_bytes = written >= options.search_bytes ? kKiB : 0,
                           .wide_bytes = 4 * kKiB,
                           .max_row_bytes = options.max_tile_bytes};
  for (const Sweep& sweep : group_into_sweeps(plan, limits)) {
    const Job& job = jobs_.emplace_back(sweep, options, traffic);
    starts_.push_back(starts_.back() + job.num_visits() * job.visit_cost());
    scratch_bytes_ = std::max(scratch_bytes_, job.scratch_bytes());
  }
}

void CpuProgram::run(std::span<std::byte* const> addresses) const {
  parallel_for(starts_.back(), grain_bytes_, [&](RangeSource& ranges) {
    Worker worker(*kernels_, scratch_bytes_);
    // A range of the axis owns the visits that start in it.
    for (Interval range; !(range = ranges.next()).empty();) {
      auto i =
          static_cast<size_t>(std::ranges::upper_bound(starts_, range.begin) - starts_.begin() - 1);
      for (; i < jobs_.size() && starts_[i] < range.end; ++i) {
        const Job& job = jobs_[i];
        const int64_t first =
            range.begin <= starts_[i] ? 0 : ceil_div(range.begin - starts_[i], job.visit_cost());
        const int64_t last = range.end >= starts_[i + 1]
                                 ? job.num_visits()
                                 : ceil_div(range.end - starts_[i], job.visit_cost());
        if (first < last) job.run(addresses, first, last, worker);
      }
    }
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
