#include "backends/cpu/tiles/gather.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/arithmetic.h"

namespace restride::cpu {
namespace {

size_t choose_loop_axis(const TileMove& move, bool follow_source) {
  const auto badness = [&](const Axis& axis) {
    // Long units hide the loop's overhead by themselves.
    const int64_t enough = move.unit_bytes >= kLineBytes ? 1 : 8;
    return std::pair(std::max<int64_t>(enough - axis.size, 0),
                     std::abs(follow_source ? axis.step.src : axis.step.dst));
  };
  return std::ranges::min_element(move.axes, {}, badness) - move.axes.begin();
}

double estimate_run_cycles(const TileMove& move) {
  const bool one_move = std::has_single_bit(static_cast<uint64_t>(move.unit_bytes));
  const auto loop = static_cast<double>(move.axes[choose_loop_axis(move, true)].size);
  return static_cast<double>(move.units()) * ((one_move ? 1.2 : 2.0) + 6 / loop);
}

template <class T>
int64_t bytes_of(const std::vector<T>& values) {
  return static_cast<int64_t>(values.capacity() * sizeof(T));
}

}  // namespace

Runs plan_runs(const TileMove& move, bool follow_source) {
  return to_runs(move, choose_loop_axis(move, follow_source));
}

std::vector<std::byte> repeat_value(const ElementBytes& value, int64_t element_bytes,
                                    int64_t count) {
  // At least a block, so that a shuffle can load it.
  std::vector<std::byte> row(std::max(element_bytes * count, kBlockBytes));
  std::memcpy(row.data(), value.data(), element_bytes);
  for (size_t done = element_bytes; done < row.size(); done *= 2) {
    std::memcpy(row.data() + done, row.data(), std::min(done, row.size() - done));
  }
  return row;
}

int64_t size_bytes(const Runs& runs) { return bytes_of(runs.origins); }

Gather::Gather(const TileMove& move, ScratchPlace place, const Kernels& kernels, bool search)
    : kernels_(&kernels), offset_(place.offset), work_bytes_(move.units() * move.unit_bytes) {
  if (search && kernels.vector_bytes >= kBlockBytes && !move.axes.empty()) {
    double cycles = estimate_run_cycles(move);
    transpose_ = plan_transpose(move, kernels.vector_bytes, place.spare_offset - place.offset);
    if (transpose_) cycles = std::min(cycles, transpose_->cycles);
    shuffle_ = plan_shuffle(move, place.offset, place.shared, cycles);
    if (shuffle_ || (transpose_ && transpose_->cycles > cycles)) transpose_.reset();
  }
  if (transpose_) {
    const Transpose& table = transpose_->table;
    work_bytes_ = round_up(std::ssize(table.rows), table.store_bytes / table.unit_bytes) *
                  std::ssize(table.windows) * table.window_bytes;
  } else if (shuffle_) {
    work_bytes_ = shuffle_->blocks * kBlockBytes;
  }
  if (!shuffle_ && (!transpose_ || transpose_->src_end > move.src_end())) {
    runs_ = plan_runs(move, /*follow_source=*/true);
  }
}

void Gather::run(std::byte* scratch, const std::byte* src, int64_t readable_bytes,
                 PrefetchPipeline& pipeline) const {
  if (shuffle_) {
    for (const Shuffle& table : shuffle_->tables) kernels_->shuffle(scratch, src, table, pipeline);
  } else if (transpose_ && transpose_->src_end <= readable_bytes) {
    kernels_->transpose(scratch + offset_, src, transpose_->table, pipeline);
  } else {
    kernels_->copy_runs(scratch + offset_, src, runs_, pipeline);
  }
}

std::string Gather::describe() const {
  if (shuffle_) return fmt::format("shuffle of {} loads", shuffle_->tables[0].terms.size());
  if (!transpose_) return fmt::format("runs of {} B", runs_.bytes);
  return fmt::format("transpose of {} B in {} B loads", transpose_->table.unit_bytes,
                     transpose_->table.window_bytes);
}

int64_t Gather::size_bytes() const {
  int64_t bytes = static_cast<int64_t>(sizeof(Gather)) + cpu::size_bytes(runs_);
  if (transpose_) {
    const Transpose& table = transpose_->table;
    bytes += bytes_of(table.rows) + bytes_of(table.windows) + bytes_of(table.columns);
  }
  if (shuffle_) {
    bytes += bytes_of(shuffle_->tables);
    for (const Shuffle& table : shuffle_->tables)
      bytes += bytes_of(table.terms) + bytes_of(table.series);
  }
  return bytes;
}

}  // namespace restride::cpu
