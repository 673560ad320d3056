#include "backends/cpu/job.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cpu/tiling.h"
#include "core/small_buffer.h"

namespace restride::cpu {
namespace {

struct ThreadMemory {
  struct alignas(kLineBytes) Line {
    std::array<std::byte, kLineBytes> bytes;
  };
  std::vector<Line> scratch;
  std::vector<int64_t> lines;
};

ThreadMemory& thread_memory(int64_t scratch_bytes) {
  thread_local ThreadMemory memory;
  const auto lines = static_cast<size_t>(scratch_bytes / kLineBytes + 1);
  if (memory.scratch.size() < lines) memory.scratch.resize(lines);
  return memory;
}

}  // namespace

struct Job::Position {
  SmallBuffer<std::byte*> targets;
  SmallBuffer<SourceCursor> sources;
  const TileProgram* program = nullptr;

  explicit Position(const Job& job) : targets(job.targets_.size()), sources(job.sources_.size()) {}
};

Job::Job(const Sweep& sweep, const Options& options, Traffic traffic)
    : tile_(choose_tile(sweep, options)), prefetches_(traffic.prefetches) {
  Dims walked;  // the sweep's dimensions that have several tiles, outermost first
  for (const int64_t d : memory_order(leading_operand(sweep).strides_bytes)) {
    if (tile_[static_cast<int>(d)] < sweep.shape[static_cast<int>(d)]) walked.insert(0, d);
  }
  std::vector<Dims> shapes = {tile_};
  for (const int64_t dim : walked) {
    const auto d = static_cast<int>(dim);
    if (const int64_t rest = sweep.shape[d] % tile_[d]; rest > 0) {
      ragged_.push_back(grid_.size());
      for (size_t i = 0, known = shapes.size(); i < known; ++i)
        shapes.emplace_back(Dims(shapes[i]))[d] = rest;
    }
    grid_.push_back(ceil_div(sweep.shape[d], tile_[d]));
  }
  num_tiles_ = product(grid_);
  for (const Dims& shape : shapes) {
    const TileProgram& program = programs_.emplace_back(sweep, shape, options, traffic);
    scratch_bytes_ = std::max(scratch_bytes_, program.scratch_bytes());
  }

  int64_t total_bytes = 0;
  const auto walk_of = [&](const Operand& operand, int64_t extent) {
    Dims shape = sweep.shape;
    shape.back() = extent;
    total_bytes += product(shape) * itemsize(operand.dtype);
    Walk walk{
        operand.buffer, operand.offset_bytes, operand.offset_bytes + itemsize(operand.dtype), {}};
    for (int d = 0; d < shape.size(); ++d) {
      walk.end_bytes += std::max<int64_t>(operand.strides_bytes[d], 0) * (shape[d] - 1);
    }
    for (const int64_t d : walked) {
      walk.steps.push_back(operand.strides_bytes[static_cast<int>(d)] * tile_[static_cast<int>(d)]);
    }
    return walk;
  };
  for (const Operand& target : sweep.targets)
    targets_.push_back(walk_of(target, sweep.shape.back()));
  for (const Sweep::Part& part : sweep.parts) {
    for (const Operand& source : part.sources) sources_.push_back(walk_of(source, part.extent));
  }
  tile_cost_ = ceil_div(total_bytes, num_tiles_);
}

void Job::locate(std::span<std::byte* const> addresses, const Dims& index,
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
    if (index[ragged_[i]] == grid_[ragged_[i]] - 1) variant |= size_t{1} << i;
  }
  position.program = &programs_[variant];
}

void Job::run(std::span<std::byte* const> addresses, int64_t begin, int64_t end) const {
  ThreadMemory* memory =
      scratch_bytes_ > 0 || prefetches_ ? &thread_memory(scratch_bytes_) : nullptr;
  auto* scratch =
      memory == nullptr ? nullptr : reinterpret_cast<std::byte*>(memory->scratch.data());
  std::array<Position, 2> positions = {Position(*this), Position(*this)};
  Dims index = unravel(begin, grid_);
  locate(addresses, index, positions[begin % 2]);
  for (int64_t tile = begin; tile < end; ++tile) {
    Position& current = positions[tile % 2];
    Prefetcher prefetcher;
    // Also past `end`: this thread usually takes the next range too.
    if (next_index(index, grid_)) {
      Position& next = positions[(tile + 1) % 2];
      locate(addresses, index, next);
      if (prefetches_) {
        memory->lines.clear();
        next.program->list_lines(next.targets.span(), next.sources.span(), memory->lines);
        prefetcher = Prefetcher(memory->lines, current.program->work_bytes());
      }
    }
    current.program->run(current.targets.span(), current.sources.span(), scratch, prefetcher);
  }
}

std::string Job::describe() const {
  return fmt::format("{} tiles of {}, {} in, {} out: {}", num_tiles_, to_string(tile_),
                     sources_.size(), targets_.size(), programs_[0].describe());
}

int64_t Job::size_bytes() const {
  auto bytes = static_cast<int64_t>(sizeof(Job) +
                                    (targets_.capacity() + sources_.capacity()) * sizeof(Walk));
  for (const TileProgram& program : programs_) bytes += program.size_bytes();
  return bytes;
}

}  // namespace restride::cpu
