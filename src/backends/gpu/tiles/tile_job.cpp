#include "backends/gpu/tiles/tile_job.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <utility>

#include "backends/gpu/row_job.h"
#include "backends/gpu/tiles/tile_levels.h"
#include "backends/gpu/tiles/tile_run.h"

namespace restride::gpu {
namespace {

/// With its margins, this is the shared memory that a block gets without asking.
constexpr int64_t kMostImageBytes = 47 * kKiB;

constexpr int64_t kLineBytes = 128;

class TileJobWriter {
 public:
  TileJobWriter(const TiledBox& box, Residues residues, int64_t tile_bytes, TableWriter& writer)
      : box_(box),
        residues_(residues),
        writer_(writer),
        size_(itemsize(box.destination.dtype)),
        extents_(choose_tile(box, residues, tile_bytes)),
        overlap_(overlap_of(box, extents_, residues)),
        widest_(box.widest()) {
    find_runs();
    lay_out_image();
    lay_out_grid();
  }

  void write() {
    for (const Assignment& part : box_.parts) write_part(part);
    const int64_t vectors = std::max<int64_t>(run_bytes_ / kVectorBytes, 1);
    std::vector<Digit> digits = {{vectors, -1, kVectorBytes}};
    for (const int d : rows_) digits.push_back({extents_[d], d});
    const Levels levels(digits);
    // Warps take tasks in turns, so the long ones come first.
    std::ranges::stable_sort(tasks_, std::greater(), &std::pair<int64_t, WarpTask>::first);
    std::vector<WarpTask> tasks;
    tasks.reserve(tasks_.size());
    for (const auto& [length, task] : tasks_) tasks.push_back(task);
    const TileJob job{
        .header = {static_cast<uint32_t>(blocks_), kTiledJob},
        .grid_rank = static_cast<uint32_t>(grid_.size()),
        .grid_at = writer_.append(grid_),
        .num_tasks = static_cast<uint32_t>(tasks.size()),
        .tasks_at = writer_.append(tasks),
        .destination_at = write_operand(box_.destination, size_, levels),
        .runs = static_cast<uint32_t>(runs_),
        .run_bytes = static_cast<uint32_t>(run_bytes_),
        .run_vectors = static_cast<uint32_t>(vectors),
        .levels = levels.count(),
        .has_partial_vectors =
            std::min(alignment(box_.destination, rows_), alignment_of(run_bytes_)) < kVectorBytes,
        .overlaps = overlap_.steps == 0 ? 0U : (grid_dims_[0] == overlap_.dim ? 1U : 2U)};
    writer_.add_job(
        writer_.append(job, levels.records(image_strides_)), blocks_,
        runs_ * pitch_ + 2 * kImageMargin + kVectorBytes,
        fmt::format("tiles {} of {}: {} parts, {}; runs of {} B, pitch {}{}", to_string(extents_),
                    to_string(box_.shape), box_.parts.size(), widest_body_, run_bytes_, pitch_,
                    overlap_.steps > 0 ? ", overlapping" : ""));
  }

 private:
  /// Splits the tile's dimensions into the destination's run and the rest. Where that costs no
  /// partial vectors, the run ends at the dimensions that a warp's loads span, so that padding can
  /// spread them over the banks.
  void find_runs() {
    const plan::Operand& destination = box_.destination;
    const bool is_aligned = row_alignment(destination, residues_) >= kVectorBytes;
    const Dims& source = leading_operand(widest_).strides_bytes;
    run_bytes_ = size_;
    for (int d = extents_.size() - 1; d >= 0; --d) {
      if (extents_[d] == 1) continue;
      const bool ends_here = std::abs(source[d]) < kLineBytes && is_aligned &&
                             box_.parts.size() == 1 && run_bytes_ > size_ &&
                             run_bytes_ % kVectorBytes == 0;
      if (rows_.empty() && destination.strides_bytes[d] == run_bytes_ && !ends_here) {
        run_bytes_ *= extents_[d];
      } else {
        rows_.push_back(d);
        runs_ *= extents_[d];
      }
    }
  }

  /// Runs follow each other in the source's order, so that its vectors scatter in even steps.
  Dims image_strides(int64_t pitch) const {
    Dims strides = box_.destination.strides_bytes;
    for (const int d : plan::nearest_first(leading_operand(widest_).strides_bytes)) {
      if (std::ranges::find(rows_, d) == rows_.end()) continue;
      strides[d] = pitch;
      pitch *= extents_[d];
    }
    return strides;
  }

  void lay_out_image() {
    const Dims trial = image_strides(kTrialPitch);
    const Dims extents = extents_of(widest_);
    widest_run_ = choose_run(widest_, extents, trial);
    const int64_t room =
        runs_ > 1 ? std::min(runs_ * run_bytes_ * 5 / 4, kMostImageBytes) / runs_ - run_bytes_ : 0;
    pitch_ = run_bytes_;
    if (!widest_.goes_by_lines) {
      pitch_ += avoid_conflicts(widest_run_, extents, trial, size_, run_bytes_, room);
    } else if (run_bytes_ % kLineBytes == 0 && room >= kVectorBytes) {
      pitch_ += kVectorBytes;  // or a column would lie in few of the cache's sets
    }
    image_strides_ = image_strides(pitch_);
    for (int64_t* step : {&widest_run_.inner_step, &widest_run_.outer_step}) {
      *step = *step / kTrialPitch * pitch_ + *step % kTrialPitch;
    }
  }

  /// Neighbours in the destination run first, then those in the source, and so on in turns.
  /// The source's go first if they are few.
  void lay_out_grid() {
    std::array orders = {plan::nearest_first(box_.destination.strides_bytes),
                         plan::nearest_first(leading_operand(widest_).strides_bytes)};
    for (std::vector<int>& order : orders) {
      std::erase_if(order, [&](int d) { return extents_[d] == box_.shape[d]; });
    }
    if (!orders[1].empty() &&
        ceil_div(box_.shape[orders[1][0]], extents_[orders[1][0]]) <= kFewTiles) {
      std::swap(orders[0], orders[1]);
    }
    for (size_t i = 0; i < 2 * orders[0].size(); ++i) {
      const int d = orders[i % 2][i / 2];
      if (std::ranges::find(grid_dims_, d) != grid_dims_.end()) continue;
      const int64_t step = extents_[d] - (d == overlap_.dim ? overlap_.steps : 0);
      const int64_t last_start = box_.shape[d] - extents_[d];
      grid_dims_.push_back(d);
      grid_.push_back(
          {divisor(ceil_div(last_start, step) + 1), static_cast<uint32_t>(step), last_start});
      blocks_ *= grid_.back().tiles.size;
    }
  }

  Dims extents_of(const Assignment& part) const {
    Dims extents = extents_;
    extents.back() = std::min(extents.back(), part.shape.back());
    return extents;
  }

  /// Of the starts of an operand's runs, in every tile.
  int64_t alignment(const plan::Operand& operand, const std::vector<int>& rows) const {
    int64_t bits = residues_[operand.buffer] + operand.offset_bytes;
    for (const int d : rows) bits |= operand.strides_bytes[d];
    for (size_t i = 0; i < grid_.size(); ++i) {
      const int64_t stride = operand.strides_bytes[grid_dims_[i]];
      bits |= (grid_[i].tiles.size > 2 ? stride * grid_[i].step : 0) | stride * grid_[i].last_start;
    }
    return alignment_of(bits);
  }

  uint32_t write_operand(const plan::Operand& operand, int64_t lane_stride, const Levels& levels) {
    std::vector<int64_t> strides = levels.steps(operand.strides_bytes);
    for (size_t i = 0; i < grid_dims_.size(); ++i) {
      strides.insert(strides.begin() + i, operand.strides_bytes[grid_dims_[i]]);
    }
    return writer_.append_operand(operand, lane_stride, strides);
  }

  void write_part(const Assignment& part) {
    const Dims extents = extents_of(part);
    const TileRun run = &part == &widest_ ? widest_run_ : choose_run(part, extents, image_strides_);
    std::vector<Digit> digits = {{run.group, -1, run.lanes}};
    for (const int d : run.rows) digits.push_back({extents[d], d});
    digits.push_back({run.groups(), -1, run.group * run.lanes});
    const Levels levels(digits);

    Arguments arguments{static_cast<uint32_t>(1 + part.inputs.size()),
                        static_cast<uint32_t>(kFirstStrideWord + grid_.size() + levels.count()),
                        write_operand(part.outputs[0], 0, levels), 0};
    std::vector<BodyInput> inputs;
    for (const plan::Operand& input : part.inputs) {
      const int64_t lane_stride = input.strides_bytes[run.lane_dim];
      const int64_t starts =
          std::min(alignment(input, run.rows), alignment_of(run.length * lane_stride));
      write_operand(input, lane_stride, levels);
      inputs.push_back(
          {input.dtype, input_access(input, lane_stride, run.lanes, starts, residues_)});
    }
    const Body body =
        Body::of(part, /*is_tiled=*/true, run.lanes, Access::kAligned, std::move(inputs));
    arguments.constants_at = writer_.append_constants(part, body);
    const bool does_wrap = run.inner < run.length;
    if (&part == &widest_) {
      widest_body_ = fmt::format("{} along {} elements{}, in groups of {}", to_string(body),
                                 run.length, does_wrap ? " that wrap" : "", run.group);
    }

    const int64_t items = product(extents) / run.length * run.groups() * run.group;
    const int64_t warps = std::min<int64_t>(
        ceil_div(items, kWarpThreads * (box_.parts.size() > 1 ? body.unroll() : 1)), kBlockWarps);
    uint32_t wraps = 0;
    for (int64_t bit = 0; bit < 32 && does_wrap; bit += run.inner) wraps |= 1U << bit;
    const int64_t offset = part.outputs[0].offset_bytes - box_.destination.offset_bytes;
    const uint32_t at = writer_.append(
        TilePart{.arguments = arguments,
                 .body = 0,
                 .threads = static_cast<uint32_t>(warps * kWarpThreads),
                 .items = static_cast<uint32_t>(items),
                 .levels = levels.count(),
                 .last_position = static_cast<uint32_t>(run.length - run.lanes),
                 .image_offset = static_cast<uint32_t>(kImageMargin + offset),
                 .lane_step = static_cast<uint32_t>(run.inner_step),
                 .wrap_step = static_cast<uint32_t>(run.outer_step - run.inner * run.inner_step),
                 .inner = static_cast<uint32_t>(run.inner),
                 .inner_reciprocal = does_wrap ? reciprocal(run.inner) : 0,
                 .wraps = wraps},
        levels.records(image_strides_));
    writer_.refer_to(body, at + offsetof(TilePart, body));
    for (uint32_t warp = 0; warp < warps; ++warp) {
      tasks_.emplace_back(items / warps, WarpTask{at, warp * kWarpThreads});
    }
  }

  const TiledBox& box_;
  Residues residues_;
  TableWriter& writer_;
  int64_t size_;
  Dims extents_;
  TileOverlap overlap_;
  const Assignment& widest_;
  TileRun widest_run_;
  std::string widest_body_;

  int64_t run_bytes_ = 0;
  std::vector<int> rows_;
  int64_t runs_ = 1;
  int64_t pitch_ = 0;
  Dims image_strides_;

  std::vector<int> grid_dims_;
  std::vector<GridDim> grid_;
  int64_t blocks_ = 1;
  std::vector<std::pair<int64_t, WarpTask>> tasks_;  // with their items
};

}  // namespace

void write_tile_job(const TiledBox& box, Residues residues, int64_t tile_bytes,
                    TableWriter& writer) {
  TileJobWriter(box, residues, tile_bytes, writer).write();
}

}  // namespace restride::gpu
