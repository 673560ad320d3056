#include "backends/cpu/tile_program.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "backends/cpu/tiling.h"
#include "core/small_buffer.h"

namespace restride::cpu {
namespace {

Dims scaled(Dims strides, int64_t factor) {
  for (int64_t& stride : strides) stride *= factor;
  return strides;
}

Dims part_shape(const Sweep& sweep, const Sweep::Part& part, Dims tile) {
  if (sweep.parts.size() > 1) tile.back() = part.extent;
  return tile;
}

/// A fill reads one row of its value again and again.
Dims source_strides(const Sweep::Part& part, int ndim, int64_t element_bytes) {
  if (!part.sources.empty()) return part.sources[0].strides_bytes;
  Dims strides = Dims::filled(ndim, 0);
  strides.back() = element_bytes;
  return strides;
}

std::vector<std::byte> repeat(const ElementBytes& value, int64_t element_bytes, int64_t count) {
  // At least a block, so that a shuffle can load it.
  std::vector<std::byte> row(std::max(element_bytes * count, kBlockBytes));
  std::memcpy(row.data(), value.data(), element_bytes);
  for (size_t done = element_bytes; done < row.size(); done *= 2) {
    std::memcpy(row.data() + done, row.data(), std::min(done, row.size() - done));
  }
  return row;
}

/// Whether a detour through scratch memory would make the destination's runs no longer, or not by
/// enough to pay for it.
bool goes_direct(const TileMove& move, bool streams) {
  if (move.axes.empty() || move.unit_bytes >= (streams ? kKiB : kLineBytes)) return true;
  const Axis& inner = move.axes.back();
  return inner.step.dst != move.unit_bytes &&
         (move.unit_bytes >= kLineBytes || std::ranges::none_of(move.axes, [&](const Axis& axis) {
            return axis.step.src != 0 && std::abs(axis.step.src) < std::abs(inner.step.src);
          }));
}

bool changes_inner_dim(const Sweep& sweep) {
  return memory_order(leading_operand(sweep).strides_bytes)[0] != sweep.shape.size() - 1;
}

}  // namespace

TileProgram::TileProgram(const Sweep& sweep, const Dims& tile, const Options& options,
                         Traffic traffic)
    : kernels_(options.kernels), streams_(traffic.streams) {
  const Operand& target = sweep.targets[0];
  const Sweep::Part& first = sweep.parts[0];
  const bool search = product(sweep.shape) * itemsize(target.dtype) >= options.search_bytes;
  if (first.expr.kind == Expr::Kind::kReduce ||
      (!first.sources.empty() && first.sources[0].dtype != target.dtype)) {
    plan_expression(sweep, tile, search);
  } else {
    plan_copy(sweep, tile, search);
  }
  streams_ &= write_.bytes >= 2 * kLineBytes;
  work_bytes_ += product(tile) * itemsize(target.dtype) * std::ssize(sweep.targets);
  if (traffic.prefetches) plan_prefetches(sweep, tile);
}

void TileProgram::plan_copy(const Sweep& sweep, const Dims& tile, bool search) {
  const Operand& target = sweep.targets[0];
  const int64_t element_bytes = itemsize(target.dtype);
  int next_source = 0;
  for (const Sweep::Part& part : sweep.parts) {
    Input& input = inputs_.emplace_back();
    if (part.sources.empty()) {
      input.pattern = repeat(part.expr.value, element_bytes, part_shape(sweep, part, tile).back());
    } else {
      input.source = next_source++;
    }
  }
  if (sweep.parts.size() == 1) {
    const TileMove move(tile, source_strides(sweep.parts[0], tile.size(), element_bytes),
                        target.strides_bytes, element_bytes);
    if (!search || goes_direct(move, streams_)) {
      write_ = plan_runs(move, /*follow_source=*/false);
      return;
    }
  }
  const Dims strides =
      scaled(scratch_strides(tile, target, changes_inner_dim(sweep)), element_bytes);
  const int64_t tile_bytes = round_up(tile[0] * strides[0], kLineBytes);
  for (size_t i = 0; i < sweep.parts.size(); ++i) {
    const Sweep::Part& part = sweep.parts[i];
    const TileMove move(part_shape(sweep, part, tile),
                        source_strides(part, tile.size(), element_bytes), strides, element_bytes);
    const ScratchPlace place{part.begin * element_bytes, tile_bytes, sweep.parts.size() > 1};
    inputs_[i].gather.emplace(move, place, *kernels_, search);
  }
  write_ = plan_runs(TileMove(tile, strides, target.strides_bytes, element_bytes), false);
  scratch_bytes_ = 2 * tile_bytes;
  work_bytes_ = product(tile) * element_bytes;
}

void TileProgram::plan_expression(const Sweep& sweep, const Dims& tile, bool search) {
  const Operand& target = sweep.targets[0];
  const Sweep::Part& part = sweep.parts[0];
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
  for (const Operand& source : part.sources) {
    Input& input = inputs_.emplace_back();
    input.source = static_cast<int>(inputs_.size()) - 1;
    work_bytes_ += evaluated_count_ * from_bytes;
    const TileMove move(tile, source.strides_bytes, scaled(strides, from_bytes), from_bytes);
    if (dense && move.axes.empty()) continue;
    // The next slot is still free, and serves as this gather's spare row.
    input.scratch_offset = scratch_bytes_;
    scratch_bytes_ += slot_bytes;
    input.gather.emplace(move, ScratchPlace{input.scratch_offset, scratch_bytes_, false}, *kernels_,
                         search);
    work_bytes_ += product(tile) * from_bytes;
  }
  scratch_bytes_ += slot_bytes;

  const TileMove write(tile, scaled(strides, to_bytes), target.strides_bytes, to_bytes);
  write_ = plan_runs(write, /*follow_source=*/false);
  evaluates_into_target_ = !streams_ && write.axes.empty() && sweep.targets.size() == 1;
}

void TileProgram::plan_prefetches(const Sweep& sweep, const Dims& tile) {
  auto input = inputs_.begin();
  for (const Sweep::Part& part : sweep.parts) {
    if (part.sources.empty()) ++input;
    for (const Operand& source : part.sources) {
      (input++)->lines =
          cache_lines(part_shape(sweep, part, tile), source.strides_bytes, itemsize(source.dtype));
    }
  }
  const Operand& target = sweep.targets[0];
  if (!streams_) {
    target_lines_ = cache_lines(tile, target.strides_bytes, itemsize(target.dtype));
    return;
  }
  // A streamed run reads only the lines at its ends, and only if it shares them.
  rows_keep_alignment_ = write_.bytes % kLineBytes == 0;
  for (const Offsets origin : write_.origins) {
    for (int64_t i = 0; i < write_.count; ++i) {
      const int64_t begin = origin.dst + i * write_.step.dst;
      rows_keep_alignment_ &= begin % kLineBytes == 0;
      target_lines_.insert(target_lines_.end(), {begin, begin + write_.bytes});
    }
  }
}

void TileProgram::list_lines(std::span<std::byte* const> targets,
                             std::span<const SourceCursor> sources,
                             std::vector<int64_t>& lines) const {
  const auto append = [&](const void* base, const std::vector<int64_t>& offsets) {
    const auto address = reinterpret_cast<int64_t>(base);
    const size_t size = lines.size();
    lines.resize(size + offsets.size());
    std::ranges::transform(offsets, lines.data() + size, [=](int64_t at) { return address + at; });
  };
  for (const Input& input : inputs_) append(address_of(input, sources), input.lines);
  for (const std::byte* target : targets) {
    const auto address = reinterpret_cast<int64_t>(target);
    if (!streams_) {
      append(target, target_lines_);
    } else if (!rows_keep_alignment_ || address % kLineBytes != 0) {
      for (const int64_t boundary : target_lines_) {
        if ((address + boundary) % kLineBytes != 0) lines.push_back(address + boundary);
      }
    }
  }
}

const std::byte* TileProgram::address_of(const Input& input,
                                         std::span<const SourceCursor> sources) {
  return input.source < 0 ? input.pattern.data() : sources[input.source].address;
}

void TileProgram::run(std::span<std::byte* const> targets, std::span<const SourceCursor> sources,
                      std::byte* scratch, Prefetcher& prefetcher) const {
  SmallBuffer<const std::byte*> values(evaluator_ ? inputs_.size() : 0);
  const std::byte* result = scratch;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Input& input = inputs_[i];
    result = address_of(input, sources);
    if (input.gather) {
      const int64_t readable =
          input.source < 0 ? std::ssize(input.pattern) : sources[input.source].readable_bytes;
      input.gather->run(scratch, result, readable, prefetcher);
      result = scratch + input.scratch_offset;
    }
    if (evaluator_) values[i] = result;
  }
  if (evaluator_) {
    evaluator_->run(evaluates_into_target_ ? targets[0] : scratch, values.span(), evaluated_count_,
                    prefetcher);
    if (evaluates_into_target_) return;
    result = scratch;
  }
  for (std::byte* target : targets) {
    (streams_ ? kernels_->stream_runs : kernels_->copy_runs)(target, result, write_, prefetcher);
  }
}

std::string TileProgram::describe() const {
  std::string text;
  for (const Input& input : inputs_) {
    const std::string step = input.gather ? input.gather->describe() + ", " : "";
    if (text.find(step) == std::string::npos) text += step;
  }
  if (evaluator_) text += "evaluate, ";
  return text + fmt::format("{} runs of {} B", streams_ ? "stream" : "store", write_.bytes);
}

int64_t TileProgram::size_bytes() const {
  int64_t bytes = static_cast<int64_t>(sizeof(TileProgram) + inputs_.capacity() * sizeof(Input)) +
                  cpu::size_bytes(write_) + 8 * std::ssize(target_lines_);
  for (const Input& input : inputs_) {
    bytes += std::ssize(input.pattern) + 8 * std::ssize(input.lines) +
             (input.gather ? input.gather->size_bytes() : 0);
  }
  return bytes;
}

}  // namespace restride::cpu
