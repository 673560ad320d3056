#include "runtime/compiled_plan.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "core/dtype_traits.h"

namespace restride {

bool computes_in_float64(const Plan& plan) {
  const auto is_float64 = [](const auto& value) {
    return real_dtype(value.dtype) == DType::kFloat64;
  };
  return std::ranges::any_of(plan.moves(), [&](const Move& move) {
    if (move.expr.formula && std::ranges::any_of(*move.expr.formula, is_float64)) return true;
    return !move.sources.empty() && !move.is_plain_copy() &&
           (is_float64(move.dst) || std::ranges::any_of(move.sources, is_float64));
  });
}

CompiledPlan::CompiledPlan(Plan source)
    : plan(std::move(source)), needs_fp64(computes_in_float64(plan)) {
  std::map<int, bool> written;
  for (const Move& move : plan.moves()) {
    written[move.dst.buffer] = true;
    for (const Operand& operand : move.sources) written.emplace(operand.buffer, false);
  }
  for (const auto& [buffer, writes] : written) uses.push_back({buffer, writes});
}

int64_t CompiledPlan::size_bytes() const {
  int64_t bytes = plan.size_bytes() + (program ? program->size_bytes() : 0);
  for (const Step& step : steps) bytes += step.compiled->size_bytes();
  for (const auto& leg : legs) bytes += leg->size_bytes();
  return bytes;
}

void plan_waits(CompiledPlan& compiled, std::span<const Place> places) {
  std::set<std::tuple<Place, int, int>> waited;  // (runs_on, link, the device waited for)
  const bool host_takes_part =
      std::ranges::any_of(compiled.steps, [](const Step& step) { return is_host(step.runs_on); });
  for (Step& step : compiled.steps) {
    std::erase_if(step.after, [&](size_t earlier) {
      return compiled.steps[earlier].runs_on == step.runs_on &&
             compiled.steps[earlier].link == step.link;
    });
    std::map<int, bool> written;
    for (const BufferUse use : step.compiled->uses) {
      const bool is_callers = use.buffer < std::ssize(places);
      const Place place =
          is_callers ? places[use.buffer] : compiled.scratch[use.buffer - places.size()].place;
      step.uses_callers_host_memory |= (is_callers || host_takes_part) && is_host(place);
      if (!is_host(place)) written[place] |= use.writes;
    }
    // A link stands in for the current stream, also where only host memory is concerned.
    if (step.link == 0) {
      written.erase(step.runs_on);
    } else {
      written.emplace(step.runs_on, false);
    }
    for (const auto& [device, writes] : written) {
      step.joined_by.push_back({device, writes});
      if (waited.emplace(step.runs_on, step.link, device).second) {
        step.waits_for.push_back({device, writes});
      }
    }
  }
  std::set<std::tuple<Place, int, int>> joined;
  for (auto step = compiled.steps.rbegin(); step != compiled.steps.rend(); ++step) {
    std::erase_if(step->joined_by, [&](Step::Touch touch) {
      return !joined.emplace(step->runs_on, step->link, touch.device).second;
    });
  }
}

}  // namespace restride
