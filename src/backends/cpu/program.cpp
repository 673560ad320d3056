#include "backends/cpu/program.h"

#include <algorithm>
#include <map>

#include "backends/cpu/nest_job.h"
#include "backends/cpu/tiles/tiling.h"
#include "runtime/device/thread_pool.h"

namespace restride::cpu {

CpuProgram::CpuProgram(const plan::Plan& plan, const Options& options)
    : starts_{0}, grain_bytes_(options.grain_bytes), kernels_(options.kernels) {
  const int64_t written = plan.bytes_written();
  int64_t read = written;
  for (const plan::Move& move : plan.moves()) {
    if (move.expr.reduced_dims > 0)
      read = std::max(read, plan::distinct_bytes(move.shape, plan::leading_source(move)));
  }
  const plan::Context whole = plan.context().value_or(plan::Context{read, written});
  const Traffic traffic{.is_non_temporal = whole.bytes_written >= options.non_temporal_bytes,
                        .prefetches = whole.bytes_read >= options.prefetching_bytes};
  if (plan.context() && written <= options.flat_bytes && FlatMoves::suit(plan)) {
    flat_.emplace(plan, *kernels_, traffic.is_non_temporal);
    return;
  }
  const plan::SweepLimits limits{.narrow_bytes = written >= options.search_bytes ? kKiB : 0,
                                 .wide_bytes = 4 * kKiB,
                                 .max_row_bytes = options.max_tile_bytes};
  const bool is_fused = std::ranges::any_of(
      plan.moves(), [](const plan::Move& move) { return move.expr.formula != nullptr; });
  std::map<std::vector<int64_t>, size_t> reading;
  // Jobs with equal keys are one team. The boxes of a fused function interleave, as those of Q, K
  // and V do, so theirs is empty.
  const auto add = [&](std::unique_ptr<const Job> job, std::optional<std::vector<int64_t>> key) {
    scratch_bytes_ = std::max(scratch_bytes_, job->scratch_bytes());
    size_t team = teams_.size();
    if (traffic.prefetches && key) team = reading.emplace(std::move(*key), team).first->second;
    if (team == teams_.size()) teams_.emplace_back();
    teams_[team].jobs.push_back(std::move(job));
  };
  plan::NestedPlan nested;
  if (is_fused) nested = plan::find_nests(plan, /*joins_costly=*/true);
  for (plan::LoopNest& nest : nested.nests)
    add(std::make_unique<NestJob>(std::move(nest), options, traffic), std::vector<int64_t>());
  for (const plan::Sweep& sweep :
       plan::group_into_sweeps(is_fused ? nested.others : plan.moves(), limits)) {
    auto job = std::make_unique<SweepJob>(sweep, options, traffic);
    std::optional<std::vector<int64_t>> key;
    if (is_fused) {
      key.emplace();
    } else if (traffic.prefetches && !sweep.parts[0].sources.empty()) {
      key = plan::value_key({sweep.shape, {}, {leading_operand(sweep)}, plan::Expr()});
      key->push_back(job->num_visits());
    }
    add(std::move(job), std::move(key));
  }
  for (ThreadGroup& team : teams_) {
    team.count_turns();
    starts_.push_back(starts_.back() + team.num_turns * team.turn_cost);
  }
}

void CpuProgram::ThreadGroup::count_turns() {
  // Few enough that the source stays in the L2 cache from one job to the next.
  constexpr int64_t kTilesPerTurn = 8;
  int64_t cost = 0;
  for (const auto& job : jobs) {
    cost += job->num_visits() * job->visit_cost();
    num_turns =
        std::max(num_turns, ceil_div(job->num_visits(), jobs.size() > 1 ? kTilesPerTurn : 1));
  }
  turn_cost = ceil_div(cost, num_turns);
}

void CpuProgram::ThreadGroup::run(std::span<std::byte* const> addresses, Interval turns,
                                  Worker& worker) const {
  if (jobs.size() == 1) return jobs[0]->run(addresses, turns.begin, turns.end, worker);
  for (int64_t turn = turns.begin; turn < turns.end; ++turn) {
    for (const auto& job : jobs) {
      const int64_t first = turn * job->num_visits() / num_turns;
      const int64_t last = (turn + 1) * job->num_visits() / num_turns;
      if (first < last) job->run(addresses, first, last, worker);
    }
  }
}

void CpuProgram::run(std::span<std::byte* const> addresses) const {
  if (flat_) return flat_->run(addresses);
  runtime::parallel_for(starts_.back(), grain_bytes_, [&](runtime::RangeSource& ranges) {
    Worker worker(*kernels_, scratch_bytes_);
    // A range of the axis owns the turns that start in it.
    for (Interval range; !(range = ranges.next()).empty();) {
      auto i =
          static_cast<size_t>(std::ranges::upper_bound(starts_, range.begin) - starts_.begin() - 1);
      for (; i < teams_.size() && starts_[i] < range.end; ++i) {
        const ThreadGroup& team = teams_[i];
        const int64_t first =
            range.begin <= starts_[i] ? 0 : ceil_div(range.begin - starts_[i], team.turn_cost);
        const int64_t last = range.end >= starts_[i + 1]
                                 ? team.num_turns
                                 : ceil_div(range.end - starts_[i], team.turn_cost);
        team.run(addresses, {first, last}, worker);
      }
    }
  });
}

std::string CpuProgram::describe() const {
  std::string text = flat_ ? flat_->describe() + "\n" : "";
  for (const ThreadGroup& team : teams_) {
    for (const auto& job : team.jobs)
      text += (&job == team.jobs.data() ? "" : "  and ") + job->describe() + "\n";
  }
  return text;
}

int64_t CpuProgram::size_bytes() const {
  int64_t bytes = sizeof(CpuProgram) + (flat_ ? flat_->size_bytes() : 0);
  for (const ThreadGroup& team : teams_) {
    for (const auto& job : team.jobs) bytes += job->size_bytes();
  }
  return bytes;
}

}  // namespace restride::cpu
