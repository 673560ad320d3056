#include "runtime/exec/compiled_plan.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "core/numbers/dtype_traits.h"

namespace restride::runtime {

bool computes_in_float64(const plan::Plan& plan) {
  const auto is_float64 = [](const auto& value) {
    return real_dtype(value.dtype) == DType::kFloat64;
  };
  return std::ranges::any_of(plan.moves(), [&](const plan::Move& move) {
    if (move.expr.formula && std::ranges::any_of(*move.expr.formula, is_float64)) return true;
    return !move.sources.empty() && !move.is_plain_copy() &&
           (is_float64(move.dst) || std::ranges::any_of(move.sources, is_float64));
  });
}

CompiledPlan::CompiledPlan(plan::Plan source)
    : plan(std::move(source)), needs_fp64(computes_in_float64(plan)) {
  std::map<int, bool> written;
  for (const plan::Move& move : plan.moves()) {
    written[move.dst.buffer] = true;
    for (const plan::Operand& operand : move.sources) written.emplace(operand.buffer, false);
  }
  for (const auto& [buffer, writes] : written) uses.push_back({buffer, writes});
}

int64_t CompiledSchedule::size_bytes() const {
  size_t bytes = steps.size() * (sizeof(plan::Step) + sizeof(StepWaits) + sizeof(plan::RoundSteps));
  for (const plan::Step& step : steps) {
    if (const auto* run = std::get_if<plan::RunPlan>(&step.action)) {
      bytes += run->bases.size() * sizeof(plan::Address);
    } else if (const auto* transfer = std::get_if<plan::Transfer>(&step.action)) {
      bytes += (transfer->sends.size() + transfer->receives.size()) * sizeof(plan::Message);
    }
  }
  for (const auto& plan : plans) bytes += plan->size_bytes();
  return static_cast<int64_t>(bytes);
}

int64_t CompiledPlan::size_bytes() const {
  int64_t bytes = plan.size_bytes() + (program ? program->size_bytes() : 0) + schedule.size_bytes();
  for (const CompiledSchedule& chunk : chunks) bytes += chunk.size_bytes();
  return bytes;
}

void plan_waits(CompiledSchedule& compiled, std::span<const plan::Place> places) {
  std::vector<plan::Step>& steps = compiled.steps;
  std::set<std::tuple<plan::Place, int, int>> waited;  // (runs_on, link, the device waited for)
  const bool host_takes_part = std::ranges::any_of(
      steps, [](const plan::Step& step) { return plan::is_host(step.runs_on); });
  for (size_t i = 0; i < steps.size(); ++i) {
    plan::Step& step = steps[i];
    StepWaits& waits = compiled.waits[i];
    std::erase_if(step.after, [&](size_t earlier) {
      return steps[earlier].runs_on == step.runs_on && steps[earlier].link == step.link;
    });
    for (const size_t earlier : step.after) compiled.waits[earlier].is_awaited = true;
    std::map<int, bool> written;
    for (const BufferUse use : compiled.plans[std::get<plan::RunPlan>(step.action).plan]->uses) {
      const bool is_callers = use.buffer < std::ssize(places);
      const plan::Place place =
          is_callers ? places[use.buffer] : compiled.scratch[use.buffer - places.size()].place;
      waits.uses_callers_host_memory |= (is_callers || host_takes_part) && plan::is_host(place);
      if (!plan::is_host(place)) written[place] |= use.writes;
    }
    // A link stands in for the current stream, also where only host memory is concerned.
    if (step.link == 0) {
      written.erase(step.runs_on);
    } else {
      written.emplace(step.runs_on, false);
    }
    for (const auto& [device, writes] : written) {
      waits.joined_by.push_back({device, writes});
      if (waited.emplace(step.runs_on, step.link, device).second) {
        waits.waits_for.push_back({device, writes});
      }
    }
  }
  std::set<std::tuple<plan::Place, int, int>> joined;
  for (size_t i = steps.size(); i-- > 0;) {
    StepWaits& waits = compiled.waits[i];
    std::erase_if(waits.joined_by, [&](StepWaits::Touch touch) {
      return !joined.emplace(steps[i].runs_on, steps[i].link, touch.device).second;
    });
    waits.is_awaited |= waits.uses_callers_host_memory || !waits.joined_by.empty();
  }
}

}  // namespace restride::runtime
