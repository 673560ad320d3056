#include "backends/cpu/nest_job.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "core/small_buffer.h"

namespace restride::cpu {
namespace {

/// Such a band stays in the L2 cache beside the next, which is being fetched.
constexpr int64_t kMostCachedElements = 32 * kKiB;

/// A nest without reductions takes whole rows if they are short, and else pieces of them.
void choose_rows(plan::LoopNest& nest, int64_t band_elements) {
  if (nest.reduced_dims > 0) return;
  nest.reduced_dims = 1;
  if (nest.shape.size() > 1 && nest.shape.back() <= band_elements) return;
  if (nest.shape.size() == kMaxDims) return;
  nest.is_columnar = true;
  nest.shape.push_back(1);
  for (std::vector<plan::Operand>* operands : {&nest.outputs, &nest.inputs}) {
    for (plan::Operand& operand : *operands) operand.strides_bytes.push_back(0);
  }
}

}  // namespace

/// Decides which loop computes each value, and where it waits for the later ones.
class NestJob::Planner {
 public:
  Planner(NestJob& job, const plan::LoopNest& nest, const Kernels& kernels, Traffic traffic)
      : job_(job),
        nest_(nest),
        kernels_(kernels),
        traffic_(traffic),
        stages_(nest),
        is_cached_(product(job.band_) <= kMostCachedElements),
        stored_(nest.formula.size()) {
    for (size_t i = 0; i < nest.formula.size(); ++i) {
      const plan::Instruction& instruction = nest.formula[i];
      bool changes = false;
      if (instruction.kind == Kind::kLoad) {
        stored_[i] = add_operand(nest.inputs[instruction.args[0]], /*is_read=*/true);
        changes = stored_[i]->strides_bytes[0] != 0;
      }
      for (const int operand : instruction.operands()) changes = changes || is_per_band_[operand];
      is_per_band_.push_back(changes || instruction.kind == Kind::kReduce);
    }
  }

  void plan() {
    if (is_cached_ && stages_.count() > 1 && !nest_.is_columnar) gather_strided_rows();
    std::vector<std::vector<bool>> needed(stages_.count());
    for (int stage = 0; stage < stages_.count(); ++stage) needed[stage] = stages_.needed_in(stage);
    for (int stage = 0; stage < stages_.count(); ++stage) {
      std::vector<BlockLoop::Sink> sinks;
      for (const int value : stages_.reductions[stage]) {
        const plan::Instruction& reduction = nest_.formula[value];
        sinks.push_back({reduction.args[0], add_scratch(value, Extent::kKept), reduction.op});
        job_.totals_.push_back({sinks.back().place.number, nest_.formula[reduction.args[1]].value,
                                itemsize(reduction.dtype)});
      }
      if (stage == stages_.count() - 1) {
        for (const int output : stages_.varying_outputs) sinks.push_back(sink_for(output));
      }
      for (int value = 0; is_cached_ && value < std::ssize(stored_); ++value) {
        const bool is_needed_again = std::any_of(needed.begin() + stage + 1, needed.end(),
                                                 [&](const auto& later) { return later[value]; });
        if (needed[stage][value] && is_needed_again && plan::is_costly(nest_.formula[value]) &&
            !stored_[value] && extent_of(value) == Extent::kWhole) {
          sinks.push_back({value, add_scratch(value, Extent::kWhole)});
        }
      }
      for (const Extent extent : {Extent::kKept, Extent::kReduced}) hoist(sinks, extent);
      add_loop(sinks, Extent::kWhole);
      for (size_t i = 0; i < sinks.size(); ++i) {
        if (sinks[i].op) {
          stored_[stages_.reductions[stage][i]] = sinks[i].place;
        } else if (job_.places_[sinks[i].place.number].buffer < 0) {
          stored_[sinks[i].value] = sinks[i].place;
        }
      }
    }
    std::vector<BlockLoop::Sink> sinks;
    sinks.reserve(stages_.reduced_outputs.size());
    for (const int output : stages_.reduced_outputs) sinks.push_back(sink_for(output));
    add_loop(sinks, Extent::kKept);
  }

 private:
  using Kind = plan::Instruction::Kind;
  /// The dimensions of a band along which a value changes.
  enum class Extent : uint8_t { kKept, kReduced, kWhole };

  /// Once, and not in each stage.
  void gather_strided_rows() {
    for (int value = 0; value < std::ssize(stored_); ++value) {
      const std::optional<BlockLoop::Operand>& place = stored_[value];
      if (!place || std::abs(place->strides_bytes.back()) <= place->element_bytes) continue;
      const BlockLoop::Operand rows = add_scratch(value, Extent::kWhole);
      add_loop({{value, rows}}, Extent::kWhole);
      stored_[value] = rows;
    }
  }

  Extent extent_of(int value) const {
    if (!stages_.varies[value]) return Extent::kKept;
    return nest_.is_columnar && !is_per_band_[value] ? Extent::kReduced : Extent::kWhole;
  }

  Dims shape_of(Extent extent) const {
    Dims shape = extent == Extent::kKept ? Dims::filled(job_.band_.size(), 1) : job_.band_;
    shape[0] = extent == Extent::kReduced ? 1 : job_.band_[0];
    return shape;
  }

  Dims dense_strides(const Dims& shape, int64_t element_bytes) const {
    Dims strides = shape;
    int64_t stride = element_bytes;
    for (int i = shape.size(); i > 0; --i) {
      const int d = nest_.is_columnar ? i % shape.size() : i - 1;
      strides[d] = shape[d] > 1 ? stride : 0;
      stride *= shape[d];
    }
    return strides;
  }

  BlockLoop::Operand add_scratch(int value, Extent extent) {
    const int64_t size = itemsize(nest_.formula[value].dtype);
    job_.places_.push_back({.offset_bytes = job_.loops_at_});
    job_.loops_at_ += round_up(product(shape_of(extent)) * size, kLineBytes);
    return {static_cast<int>(job_.places_.size()) - 1, size, dense_strides(shape_of(extent), size)};
  }

  BlockLoop::Operand add_operand(const plan::Operand& operand, bool is_read) {
    const std::span<const int64_t> all(operand.strides_bytes.begin(), operand.strides_bytes.end());
    Dims steps(all.first(nest_.kept_dims()));
    Dims strides(all.subspan(nest_.kept_dims() - 1));
    for (int d = 0; d < strides.size(); ++d) strides[d] *= job_.band_[d] > 1 ? 1 : 0;
    steps.back() *= job_.band_[0];
    const auto number = static_cast<int>(job_.places_.size());
    job_.places_.push_back({operand.buffer, operand.offset_bytes, steps});
    const int64_t bytes = plan::distinct_bytes(job_.band_, {0, operand.dtype, 0, strides});
    job_.visit_cost_ += bytes;
    if (is_read && traffic_.prefetches && is_cached_ && steps.back() != 0 && bytes >= kKiB)
      job_.fetched_.emplace_back(number, BoxLines(job_.band_, strides, itemsize(operand.dtype)));
    return {number, itemsize(operand.dtype), strides};
  }

  BlockLoop::Sink sink_for(int output) {
    const int value = nest_.results[output];
    const BlockLoop::Operand target = add_operand(nest_.outputs[output], /*is_read=*/false);
    const int64_t terms = nest_.terms();
    const bool is_one_run =
        target.strides_bytes == dense_strides(job_.band_, target.element_bytes) &&
        (!nest_.is_columnar || terms == 1);
    if (!traffic_.is_non_temporal || !is_cached_ || !is_one_run) return {value, target};
    const BlockLoop::Operand computed = add_scratch(value, Extent::kWhole);
    job_.streamed_.push_back({target.number, computed.number, terms * target.element_bytes});
    return {value, computed};
  }

  /// What has to be computed or read for the sinks. Values that `stops` are not looked into.
  std::vector<bool> needed_for(std::span<const BlockLoop::Sink> sinks,
                               FunctionRef<bool(int)> stops) const {
    std::vector<bool> needed(stored_.size());
    for (const BlockLoop::Sink& sink : sinks) needed[sink.value] = true;
    for (int i = static_cast<int>(needed.size()) - 1; i >= 0; --i) {
      if (!needed[i] || stored_[i] || stops(i)) continue;
      for (const int operand : nest_.formula[i].operands()) needed[operand] = true;
    }
    return needed;
  }

  /// Computes beforehand the values of that smaller extent which the sinks need.
  void hoist(std::span<const BlockLoop::Sink> sinks, Extent extent) {
    const std::vector<bool> needed =
        needed_for(sinks, [&](int value) { return extent_of(value) != Extent::kWhole; });
    std::vector<BlockLoop::Sink> hoisted;
    for (int value = 0; value < std::ssize(needed); ++value) {
      if (needed[value] && !stored_[value] && extent_of(value) == extent &&
          nest_.formula[value].kind != Kind::kConstant) {
        hoisted.push_back({value, add_scratch(value, extent)});
      }
    }
    add_loop(hoisted, extent);
    for (const BlockLoop::Sink& sink : hoisted) stored_[sink.value] = sink.place;
  }

  void add_loop(std::vector<BlockLoop::Sink> sinks, Extent extent) {
    if (sinks.empty()) return;
    const std::vector<bool> needed = needed_for(sinks, [](int /*value*/) { return false; });
    plan::Formula formula;
    std::vector<BlockLoop::Operand> sources;
    std::vector<int> numbers(needed.size());
    for (size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i]) continue;
      numbers[i] = static_cast<int>(formula.size());
      plan::Instruction& instruction = formula.emplace_back(nest_.formula[i]);
      if (const std::optional<BlockLoop::Operand>& place = stored_[i]) {
        instruction.kind = Kind::kLoad;
        instruction.args = {static_cast<int>(sources.size())};
        sources.push_back(*place);
      }
      for (size_t a = 0; a < instruction.operands().size(); ++a)
        instruction.args[a] = numbers[instruction.args[a]];
    }
    for (BlockLoop::Sink& sink : sinks) sink.value = numbers[sink.value];
    const bool is_along_kept =
        extent == Extent::kKept || (extent == Extent::kWhole && nest_.is_columnar);
    job_.loops_.emplace_back(formula, sources, sinks, shape_of(extent),
                             is_along_kept ? 0 : job_.band_.size() - 1, kernels_);
  }

  NestJob& job_;
  const plan::LoopNest& nest_;
  const Kernels& kernels_;
  Traffic traffic_;
  plan::Stages stages_;
  bool is_cached_;
  /// For each value: whether it changes along the band's kept dimension, and where it can be read.
  std::vector<bool> is_per_band_;
  std::vector<std::optional<BlockLoop::Operand>> stored_;
};

NestJob::NestJob(plan::LoopNest nest, const Options& options, Traffic traffic) {
  choose_rows(nest, options.band_elements);
  const std::span<const int64_t> shape(nest.shape.begin(), nest.shape.end());
  grid_ = Dims(shape.first(nest.kept_dims()));
  band_ = Dims(shape.subspan(nest.kept_dims() - 1));
  inner_extent_ = band_[0];
  // Columns need long runs, whatever their height.
  const int64_t most = nest.is_columnar
                           ? options.band_elements / 2
                           : std::max<int64_t>(options.band_elements / nest.terms(), 1);
  band_[0] = std::min(inner_extent_, most);
  grid_.back() = ceil_div(inner_extent_, band_[0]);
  Planner(*this, nest, *options.kernels, traffic).plan();
  for (const BlockLoop& loop : loops_) {
    scratch_bytes_ = std::max(scratch_bytes_, loops_at_ + loop.scratch_bytes());
    work_ += loop.work();
  }
}

void NestJob::locate(std::span<std::byte* const> addresses, const Dims& index, std::byte* scratch,
                     std::byte** places) const {
  for (const Place& place : places_) {
    *places++ = (place.buffer < 0 ? scratch : addresses[place.buffer]) +
                (place.offset_bytes + dot(place.steps, index));
  }
}

void NestJob::run(std::span<std::byte* const> addresses, int64_t begin, int64_t end,
                  Worker& worker) const {
  SmallBuffer<std::byte*, 64> places(places_.size());
  SmallBuffer<Worker::Run> runs(streamed_.size());
  PrefetchPipeline& pipeline = worker.pipeline();
  Dims index = unravel(begin, grid_);
  for (int64_t visit = begin; visit < end; ++visit) {
    locate(addresses, index, worker.scratch(), places.data());
    const int64_t count = std::min(band_[0], inner_extent_ - index.back() * band_[0]);
    // Also past `end`: this thread usually takes the next range too.
    if (next_index(index, grid_) && !fetched_.empty()) {
      worker.begin_fetches();
      for (const auto& [number, lines] : fetched_) {
        const Place& place = places_[number];
        const std::byte* const next =
            addresses[place.buffer] + (place.offset_bytes + dot(place.steps, index));
        worker.fetch(next, lines.at(next, places[number]));
      }
    }
    pipeline.start(work_);
    for (const auto& [place, identity, size] : totals_)
      copy_elements(places[place], identity.data(), {0, size}, count, size);
    for (const BlockLoop& loop : loops_)
      loop.run(places.data(), count, worker.scratch() + loops_at_, pipeline);
    for (size_t i = 0; i < streamed_.size(); ++i) {
      const auto [target, computed, bytes] = streamed_[i];
      runs[i] = {places[target], places[computed], count * bytes};
    }
    streamed_.empty() ? pipeline.finish() : worker.store_later_nt(runs.span());
  }
}

std::string NestJob::describe() const {
  std::string steps;
  for (const BlockLoop& loop : loops_)
    steps += fmt::format("{}{}", steps.empty() ? "" : ", ", loop.num_calls());
  return fmt::format("{} bands of {}: {} loops of {} steps, {} streamed", num_visits(),
                     to_string(band_), loops_.size(), steps, streamed_.size());
}

int64_t NestJob::size_bytes() const {
  auto bytes = static_cast<int64_t>(sizeof(NestJob) + places_.size() * sizeof(Place));
  for (const BlockLoop& loop : loops_) bytes += loop.size_bytes();
  for (const auto& [place, lines] : fetched_) bytes += lines.size_bytes();
  return bytes;
}

}  // namespace restride::cpu
