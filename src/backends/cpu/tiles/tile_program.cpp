#include "backends/cpu/tiles/tile_program.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cpu/tiles/tiling.h"
#include "core/small_buffer.h"

namespace restride::cpu {
namespace {

Dims scaled(Dims strides, int64_t factor) {
  for (int64_t& stride : strides) stride *= factor;
  return strides;
}

Dims part_shape(const plan::Sweep& sweep, const plan::Sweep::Part& part, Dims tile) {
  if (sweep.parts.size() > 1) tile.back() = part.extent;
  return tile;
}

/// A fill reads one row of its value again and again.
Dims source_strides(const plan::Sweep::Part& part, int ndim, int64_t element_bytes) {
  if (!part.sources.empty()) return part.sources[0].strides_bytes;
  Dims strides = Dims::filled(ndim, 0);
  strides.back() = element_bytes;
  return strides;
}

/// Whether a detour through scratch memory would make the destination's runs no longer, or not by
/// enough to pay for it.
bool goes_direct(const TileMove& move, int64_t direct_bytes) {
  if (move.axes.empty() || move.unit_bytes >= direct_bytes) return true;
  const Axis& inner = move.axes.back();
  return inner.step.dst != move.unit_bytes &&
         (move.unit_bytes >= kLineBytes || std::ranges::none_of(move.axes, [&](const Axis& axis) {
            return axis.step.src != 0 && std::abs(axis.step.src) < std::abs(inner.step.src);
          }));
}

bool changes_inner_dim(const plan::Sweep& sweep) {
  return memory_order(leading_operand(sweep).strides_bytes)[0] != sweep.shape.size() - 1;
}

}  // namespace

TileProgram::TileProgram(const plan::Sweep& sweep, const Dims& tile, const Options& options,
                         Traffic traffic)
    : kernels_(options.kernels),
      is_non_temporal_(traffic.is_non_temporal),
      prefetches_(traffic.prefetches) {
  const plan::Operand& target = sweep.targets[0];
  const plan::Sweep::Part& first = sweep.parts[0];
  const bool search = product(sweep.shape) * itemsize(target.dtype) >= options.search_bytes;
  if (sweep.has_formula()) {
    plan_formulas(sweep, tile, search);
  } else if (first.expr.kind == plan::Expr::Kind::kReduce ||
             (!first.sources.empty() && first.sources[0].dtype != target.dtype)) {
    plan_expression(sweep, tile, search);
  } else {
    plan_copy(sweep, tile, search, is_non_temporal_ ? options.direct_bytes : kLineBytes);
  }
  is_non_temporal_ &= write_.bytes >= 2 * kLineBytes;
  keeps_alignment_ =
      write_.bytes % kLineBytes == 0 && write_.step.dst % kLineBytes == 0 &&
      std::ranges::all_of(write_.origins, [](Offsets o) { return o.dst % kLineBytes == 0; });
  if ((!is_non_temporal_ || scratch_bytes_ == 0) && !evaluates_into_target_) {
    work_bytes_ += product(tile) * itemsize(target.dtype) * std::ssize(sweep.targets);
  }
  if (prefetches_) plan_prefetches(sweep, tile);
}

/// Gives the strides with which the source is then read.
Dims TileProgram::plan_packing(const plan::Sweep& sweep, const Dims& tile, const Dims& strides) {
  const std::vector<plan::Operand>& sources = sweep.parts[0].sources;
  if (prefetches_ && sweep.parts.size() == 1 && sources.size() == 1)
    packing_ = Packing::for_box(tile, strides, itemsize(sources[0].dtype));
  return packing_ ? packing_->strides_bytes : strides;
}

void TileProgram::plan_copy(const plan::Sweep& sweep, const Dims& tile, bool search,
                            int64_t direct_bytes) {
  const plan::Operand& target = sweep.targets[0];
  const int64_t element_bytes = itemsize(target.dtype);
  int next_source = 0;
  for (const plan::Sweep::Part& part : sweep.parts) {
    Input& input = inputs_.emplace_back();
    if (part.sources.empty()) {
      input.pattern =
          repeat_value(part.expr.value, element_bytes, part_shape(sweep, part, tile).back());
    } else {
      input.source = next_source++;
    }
  }
  if (sweep.parts.size() == 1) {
    const TileMove move(tile, source_strides(sweep.parts[0], tile.size(), element_bytes),
                        target.strides_bytes, element_bytes);
    if (!search || goes_direct(move, direct_bytes)) {
      write_ = plan_runs(move, /*follow_source=*/false);
      return;
    }
  }
  const Dims strides =
      scaled(scratch_strides(tile, target, changes_inner_dim(sweep)), element_bytes);
  const int64_t tile_bytes = round_up(tile[0] * strides[0], kLineBytes);
  for (size_t i = 0; i < sweep.parts.size(); ++i) {
    const plan::Sweep::Part& part = sweep.parts[i];
    const TileMove move(part_shape(sweep, part, tile),
                        plan_packing(sweep, tile, source_strides(part, tile.size(), element_bytes)),
                        strides, element_bytes);
    const ScratchPlace place{part.begin * element_bytes, tile_bytes, sweep.parts.size() > 1};
    work_bytes_ += inputs_[i].gather.emplace(move, place, *kernels_, search).work_bytes();
  }
  write_ = plan_runs(TileMove(tile, strides, target.strides_bytes, element_bytes), false);
  scratch_bytes_ = 2 * tile_bytes;
}

void TileProgram::plan_expression(const plan::Sweep& sweep, const Dims& tile, bool search) {
  const plan::Operand& target = sweep.targets[0];
  const plan::Sweep::Part& part = sweep.parts[0];
  const int64_t from_bytes = itemsize(part.sources[0].dtype);
  const int64_t to_bytes = itemsize(target.dtype);
  evaluator_.emplace(part.expr, part.sources[0].dtype, target.dtype, *kernels_);

  // The expression runs over the padding too, which is cheaper than stepping around it.
  const Dims strides = scratch_strides(tile, target, changes_inner_dim(sweep));
  evaluated_count_ = 1;
  for (int d = 0; d < tile.size(); ++d) evaluated_count_ += (tile[d] - 1) * strides[d];
  const bool dense = evaluated_count_ == product(tile);
  const int64_t slot_bytes = round_up(evaluated_count_ * from_bytes, kLineBytes);
  scratch_bytes_ = round_up(evaluated_count_ * to_bytes, kLineBytes);
  for (const plan::Operand& source : part.sources) {
    Input& input = inputs_.emplace_back();
    input.source = static_cast<int>(inputs_.size()) - 1;
    work_bytes_ += evaluated_count_ * from_bytes;
    const TileMove move(tile, plan_packing(sweep, tile, source.strides_bytes),
                        scaled(strides, from_bytes), from_bytes);
    if (dense && move.axes.empty()) continue;
    // The next slot is still free, and serves as this gather's spare row.
    input.scratch_offset = scratch_bytes_;
    scratch_bytes_ += slot_bytes;
    input.gather.emplace(move, ScratchPlace{input.scratch_offset, scratch_bytes_, false}, *kernels_,
                         search);
    work_bytes_ += input.gather->work_bytes();
  }
  scratch_bytes_ += slot_bytes;

  const TileMove write(tile, scaled(strides, to_bytes), target.strides_bytes, to_bytes);
  write_ = plan_runs(write, /*follow_source=*/false);
  evaluates_into_target_ = !is_non_temporal_ && write.axes.empty() && sweep.targets.size() == 1;
}

void TileProgram::plan_formulas(const plan::Sweep& sweep, const Dims& tile, bool search) {
  const plan::Operand& target = sweep.targets[0];
  const int64_t element_bytes = itemsize(target.dtype);
  evaluates_into_target_ = !is_non_temporal_ && sweep.targets.size() == 1;
  const Dims strides = evaluates_into_target_
                           ? target.strides_bytes
                           : scaled(scratch_strides(tile, target, false), element_bytes);
  const int64_t result_bytes =
      evaluates_into_target_ ? 0 : round_up(tile[0] * strides[0], kLineBytes);
  scratch_bytes_ = result_bytes;
  for (const plan::Sweep::Part& part : sweep.parts) {
    const FormulaTile& formula =
        formulas_
            .emplace_back(
                part.begin * element_bytes,
                FormulaTile(part,
                            {part_shape(sweep, part, tile), target.dtype, strides, result_bytes},
                            *kernels_, search))
            .second;
    scratch_bytes_ = std::max(scratch_bytes_, formula.scratch_end());
    work_bytes_ += formula.work_bytes();
  }
  write_ = plan_runs(TileMove(tile, strides, target.strides_bytes, element_bytes), false);
}

void TileProgram::plan_prefetches(const plan::Sweep& sweep, const Dims& tile) {
  std::vector<std::pair<const plan::Operand*, int64_t>> fetched;  // with their parts' extents
  size_t number = 0;
  for (const plan::Sweep::Part& part : sweep.parts) {
    for (const plan::Operand& source : part.sources) {
      // A formula often reads one box twice, or again a few elements further on.
      const bool is_fetched =
          part.expr.formula && std::ranges::any_of(fetched, [&](const auto& other) {
            return other.first->buffer == source.buffer && other.second == part.extent &&
                   other.first->strides_bytes == source.strides_bytes &&
                   std::abs(other.first->offset_bytes - source.offset_bytes) < kLineBytes / 2;
          });
      if (!is_fetched && !packing_) {
        fetched.emplace_back(&source, part.extent);
        source_lines_.emplace_back(number, BoxLines(part_shape(sweep, part, tile),
                                                    source.strides_bytes, itemsize(source.dtype)));
      }
      ++number;
    }
  }
  const plan::Operand& target = sweep.targets[0];
  if (!is_non_temporal_) {
    target_lines_ = BoxLines(tile, target.strides_bytes, itemsize(target.dtype));
  } else if (scratch_bytes_ == 0) {
    // Non-temporal stores read only the lines that a run shares with its neighbours.
    for (const Offsets origin : write_.origins) {
      for (int64_t i = 0; i < write_.count; ++i) {
        const int64_t begin = origin.dst + i * write_.step.dst;
        run_ends_.insert(run_ends_.end(), {begin, begin + write_.bytes - 1});
      }
    }
  }
}

void TileProgram::prefetch(TilePlace place, TilePlace previous, Worker& worker) const {
  worker.begin_fetches();
  if (packing_) worker.pack_next(*packing_, place.sources[0]);
  for (const auto& [i, lines] : source_lines_) {
    const std::byte* address = place.sources[i].address;
    // What the tile before reads, such as a table that is broadcast, is in the cache by then.
    const auto is_here = [&](const SourceCursor& earlier) {
      return std::abs(earlier.address - address) < kLineBytes / 2;
    };
    constexpr size_t kNear = 4;
    const std::span<const SourceCursor> near = previous.sources.subspan(i - std::min(i, kNear));
    if (!formulas_.empty() &&
        std::ranges::any_of(near.first(std::min(near.size(), 2 * kNear + 1)), is_here))
      continue;
    worker.fetch(address, lines.at(address, previous.sources[i].address));
  }
  for (size_t i = 0; i < place.targets.size(); ++i) {
    const std::byte* address = place.targets[i];
    if (!is_non_temporal_) {
      worker.fetch(address, target_lines_.at(address, previous.targets[i]));
    } else if (!run_ends_.empty() && (!keeps_alignment_ || offset_in_line(address) != 0)) {
      worker.fetch(address, run_ends_);
    }
  }
}

const std::byte* TileProgram::address_of(const Input& input,
                                         std::span<const SourceCursor> sources) {
  return input.source < 0 ? input.pattern.data() : sources[input.source].address;
}

void TileProgram::run(TilePlace place, Next next, Slots slots, Worker& worker) const {
  const SourceCursor packed =
      packing_ ? worker.packed(*packing_, place.sources[0]) : SourceCursor{};
  if (prefetches_ && next.program != nullptr) next.program->prefetch(next.place, place, worker);
  const std::span<std::byte* const> targets = place.targets;
  const std::span<const SourceCursor> sources = packing_ ? std::span(&packed, 1) : place.sources;
  std::byte* const scratch = worker.scratch();
  PrefetchPipeline& pipeline = worker.pipeline();
  pipeline.start(work_bytes_);
  SmallBuffer<const std::byte*> values(evaluator_ ? inputs_.size() : 0);
  const std::byte* result = scratch;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Input& input = inputs_[i];
    result = address_of(input, sources);
    if (input.gather) {
      const int64_t readable =
          input.source < 0 ? std::ssize(input.pattern) : sources[input.source].readable_bytes;
      input.gather->run(scratch, result, readable, pipeline);
      result = scratch + input.scratch_offset;
    }
    if (evaluator_) values[i] = result;
  }
  if (evaluator_ || !formulas_.empty()) {
    std::byte* const out = evaluates_into_target_ ? targets[0] : scratch;
    if (evaluator_) evaluator_->run(out, values.span(), evaluated_count_, pipeline);
    std::span<const SourceCursor> unread = sources;
    for (const auto& [offset, formula] : formulas_) {
      formula.run(out + offset, scratch, unread, pipeline);
      unread = unread.subspan(formula.num_sources());
    }
    if (evaluates_into_target_) return pipeline.finish();
    result = scratch;
  }
  if (is_non_temporal_ && scratch_bytes_ > 0)
    return worker.store_later_nt(targets, write_, keeps_alignment_, slots);
  if (is_non_temporal_) worker.require_fence();
  for (std::byte* target : targets) {
    (is_non_temporal_ ? kernels_->copy_runs_nt : kernels_->copy_runs)(target, result, write_,
                                                                      pipeline);
  }
  pipeline.finish();
}

std::string TileProgram::describe() const {
  std::string text = packing_ ? "pack, " : "";
  for (const Input& input : inputs_) {
    const std::string step = input.gather ? input.gather->describe() + ", " : "";
    if (text.find(step) == std::string::npos) text += step;
  }
  if (evaluator_) text += "evaluate, ";
  for (const auto& [offset, formula] : formulas_) text += formula.describe() + ", ";
  return text + fmt::format("{} runs of {} B", is_non_temporal_ ? "stream" : "store", write_.bytes);
}

int64_t TileProgram::size_bytes() const {
  int64_t bytes = static_cast<int64_t>(sizeof(TileProgram) + inputs_.capacity() * sizeof(Input)) +
                  cpu::size_bytes(write_) + target_lines_.size_bytes() + 8 * std::ssize(run_ends_);
  if (packing_) bytes += packing_->size_bytes();
  for (const auto& [source, lines] : source_lines_) bytes += lines.size_bytes();
  for (const auto& [offset, formula] : formulas_) bytes += formula.size_bytes();
  for (const Input& input : inputs_) {
    bytes += std::ssize(input.pattern) + (input.gather ? input.gather->size_bytes() : 0);
  }
  return bytes;
}

}  // namespace restride::cpu
