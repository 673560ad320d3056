#include "backends/cpu/program.h"

#include <algorithm>
#include <map>

#include "backends/cpu/tiling.h"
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
  std::map<std::vector<int64_t>, size_t> reading;
  for (const Sweep& sweep : group_into_sweeps(plan, limits)) {
    Job job(sweep, options, traffic);
    scratch_bytes_ = std::max(scratch_bytes_, job.scratch_bytes());
    size_t team = teams_.size();
    if (traffic.prefetches && !sweep.parts[0].sources.empty()) {
      std::vector<int64_t> key = value_key({sweep.shape, {}, {leading_operand(sweep)}, Expr()});
      key.push_back(job.num_visits());
      team = reading.emplace(std::move(key), team).first->second;
    }
    if (team == teams_.size()) teams_.emplace_back();
    teams_[team].visit_cost += job.visit_cost();
    teams_[team].jobs.push_back(std::move(job));
  }
  for (const Team& team : teams_) {
    starts_.push_back(starts_.back() + team.jobs[0].num_visits() * team.visit_cost);
  }
}

void CpuProgram::Team::run(std::span<std::byte* const> addresses, Interval visits,
                           Worker& worker) const {
  // Few enough tiles that the source stays in the L2 cache from one job to the next.
  constexpr int64_t kTilesPerTurn = 8;
  const int64_t turn = jobs.size() > 1 ? kTilesPerTurn : visits.size();
  for (int64_t first = visits.begin; first < visits.end; first += turn) {
    for (const Job& job : jobs)
      job.run(addresses, first, std::min(first + turn, visits.end), worker);
  }
}

void CpuProgram::run(std::span<std::byte* const> addresses) const {
  parallel_for(starts_.back(), grain_bytes_, [&](RangeSource& ranges) {
    Worker worker(*kernels_, scratch_bytes_);
    // A range of the axis owns the visits that start in it.
    for (Interval range; !(range = ranges.next()).empty();) {
      auto i =
          static_cast<size_t>(std::ranges::upper_bound(starts_, range.begin) - starts_.begin() - 1);
      for (; i < teams_.size() && starts_[i] < range.end; ++i) {
        const Team& team = teams_[i];
        const int64_t first =
            range.begin <= starts_[i] ? 0 : ceil_div(range.begin - starts_[i], team.visit_cost);
        const int64_t last = range.end >= starts_[i + 1]
                                 ? team.jobs[0].num_visits()
                                 : ceil_div(range.end - starts_[i], team.visit_cost);
        team.run(addresses, {first, last}, worker);
      }
    }
  });
}

std::string CpuProgram::describe() const {
  std::string text;
  for (const Team& team : teams_) {
    for (const Job& job : team.jobs)
      text += (&job == team.jobs.data() ? "" : "  and ") + job.describe() + "\n";
  }
  return text;
}

int64_t CpuProgram::size_bytes() const {
  int64_t bytes = sizeof(CpuProgram);
  for (const Team& team : teams_) {
    for (const Job& job : team.jobs) bytes += job.size_bytes();
  }
  return bytes;
}

}  // namespace restride::cpu
