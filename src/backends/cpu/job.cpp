#include "backends/cpu/job.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cpu/tiles/tiling.h"
#include "core/small_buffer.h"

namespace restride::cpu {
namespace {

std::vector<int> ragged_dims(const Dims& shape, const Dims& tile) {
  std::vector<int> dims;
  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] % tile[d] != 0) dims.push_back(d);
  }
  return dims;
}

std::vector<TileProgram> plan_variants(const plan::Sweep& sweep, const Dims& tile,
                                       const std::vector<int>& ragged, const Options& options,
                                       Traffic traffic) {
  std::vector<TileProgram> programs;
  for (size_t variant = 0; variant < size_t{1} << ragged.size(); ++variant) {
    Dims shape = tile;
    for (size_t i = 0; i < ragged.size(); ++i) {
      if ((variant >> i & 1) != 0) shape[ragged[i]] = sweep.shape[ragged[i]] % tile[ragged[i]];
    }
    programs.emplace_back(sweep, shape, options, traffic);
  }
  return programs;
}

}  // namespace

struct SweepJob::Position {
  SmallBuffer<std::byte*> targets;
  SmallBuffer<SourceCursor> sources;
  const TileProgram* program = nullptr;

  explicit Position(const SweepJob& job)
      : targets(job.targets_.size()), sources(job.sources_.size()) {}
  TilePlace place() { return {targets.span(), sources.span()}; }
};

SweepJob::SweepJob(const plan::Sweep& sweep, const Options& options, Traffic traffic)
    : tile_(choose_tile(sweep, options)),
      ragged_(ragged_dims(sweep.shape, tile_)),
      programs_(plan_variants(sweep, tile_, ragged_, options, traffic)),
      order_(sweep, tile_, options.stretch_runs / programs_[0].num_runs()) {
  for (const TileProgram& program : programs_)
    scratch_bytes_ = std::max(scratch_bytes_, program.scratch_bytes());

  int64_t total_bytes = 0;
  const auto walk_of = [&](const plan::Operand& operand, int64_t extent) {
    Dims shape = sweep.shape;
    shape.back() = extent;
    total_bytes += product(shape) * itemsize(operand.dtype);
    Walk walk{
        operand.buffer, operand.offset_bytes, operand.offset_bytes + itemsize(operand.dtype), {}};
    for (int d = 0; d < shape.size(); ++d) {
      walk.end_bytes += std::max<int64_t>(operand.strides_bytes[d], 0) * (shape[d] - 1);
      walk.steps.push_back(operand.strides_bytes[d] * tile_[d]);
    }
    return walk;
  };
  for (const plan::Operand& target : sweep.targets)
    targets_.push_back(walk_of(target, sweep.shape.back()));
  for (const plan::Sweep::Part& part : sweep.parts) {
    for (const plan::Operand& source : part.sources)
      sources_.push_back(walk_of(source, part.extent));
  }
  visit_cost_ = ceil_div(total_bytes, num_visits());
}

void SweepJob::locate(std::span<std::byte* const> addresses, const Dims& index,
                      Position& position) const {
  for (size_t i = 0; i < targets_.size(); ++i) {
    const Walk& walk = targets_[i];
    position.targets[i] = addresses[walk.buffer] + (walk.offset_bytes + dot(index, walk.steps));
  }
  for (size_t i = 0; i < sources_.size(); ++i) {
    const Walk& walk = sources_[i];
    const int64_t offset = walk.offset_bytes + dot(index, walk.steps);
    position.sources[i] = {addresses[walk.buffer] + offset, walk.end_bytes - offset};
  }
  size_t variant = 0;
  for (size_t i = 0; i < ragged_.size(); ++i) {
    if (index[ragged_[i]] == order_.grid()[ragged_[i]] - 1) variant |= size_t{1} << i;
  }
  position.program = &programs_[variant];
}

void SweepJob::run(std::span<std::byte* const> addresses, int64_t begin, int64_t end,
                   Worker& worker) const {
  std::array<Position, 2> positions = {Position(*this), Position(*this)};
  Position* current = positions.data();
  Position* next = &positions[1];
  TileOrder::Cursor cursor(order_, begin);
  locate(addresses, cursor.index(), *current);
  const auto runs = static_cast<size_t>(programs_[0].num_runs());
  for (int64_t visit = cursor.visit(); visit < end; visit = cursor.visit()) {
    cursor.next();
    // Also past `end`: this thread usually takes the next range too.
    next->program = nullptr;
    if (cursor.visit() < num_visits()) locate(addresses, cursor.index(), *next);
    const size_t first_slot = order_.stretch() > 1 ? visit % order_.stretch() * runs : 0;
    current->program->run(current->place(), {next->program, next->place()},
                          {first_slot, order_.stretch() * runs}, worker);
    std::swap(current, next);
  }
}

std::string SweepJob::describe() const {
  return fmt::format("{} tiles of {}, {} in, {} out: {}", product(order_.grid()), to_string(tile_),
                     sources_.size(), targets_.size(), programs_[0].describe());
}

int64_t SweepJob::size_bytes() const {
  auto bytes = static_cast<int64_t>(sizeof(SweepJob) +
                                    (targets_.capacity() + sources_.capacity()) * sizeof(Walk));
  for (const TileProgram& program : programs_) bytes += program.size_bytes();
  return bytes;
}

}  // namespace restride::cpu
