#include "backends/gpu/tile_job.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <utility>

#include "backends/gpu/row_job.h"
#include "backends/gpu/tile_run.h"

namespace restride::gpu {
namespace {

/// Padding may take an image up to this, which leaves room for five blocks on a multiprocessor.
constexpr int64_t kMostImageBytes = 40 * kKiB;

class TileJobWriter {
 public:
  TileJobWriter(const TiledBox& box, Residues residues, int64_t tile_bytes, const Options& options,
                TableWriter& writer)
      : box_(box),
        residues_(residues),
        writer_(writer),
        size_(itemsize(box.destination.dtype)),
        extents_(choose_tile(box, residues, tile_bytes)),
        widest_(*std::ranges::max_element(box.parts, {},
                                          [](const Assignment& a) { return a.shape.back(); })) {
    find_runs();
    lay_out_image();
    lay_out_grid(options);
  }

  void write() {
    std::vector<uint32_t> parts;
    parts.reserve(box_.parts.size());
    for (const Assignment& part : box_.parts) parts.push_back(write_part(part));
    const int64_t vectors = std::max<int64_t>(run_bytes_ / kVectorBytes, 1);
    const TileJob job{
        .header = {static_cast<uint32_t>(blocks_), kTiledJob},
        .grid_rank = static_cast<uint32_t>(grid_.size()),
        .grid_at = writer_.append(grid_),
        .num_parts = static_cast<uint32_t>(parts.size()),
        .parts_at = writer_.append(parts),
        .destination_at = write_operand(box_.destination, size_, rows_),
        .runs = static_cast<uint32_t>(runs_),
        .run_bytes = static_cast<uint32_t>(run_bytes_),
        .run_vectors = divisor(vectors),
        .rank = static_cast<uint32_t>(rows_.size()),
        .has_partial_vectors =
            std::min(alignment(box_.destination, rows_), alignment_of(run_bytes_)) < kVectorBytes,
        .seam_mask = seam_mask_};
    writer_.add_job(writer_.append(job, tile_dims(rows_, extents_)), blocks_,
                    runs_ * pitch_ + 2 * kImageMargin + kVectorBytes,
                    fmt::format("tiles {} of {}: {} parts, {}; runs of {} B, pitch {}{}",
                                to_string(extents_), to_string(box_.shape), parts.size(), widest_body_,
                                run_bytes_, pitch_, seam_mask_ != 0 ? ", overlapping" : ""));
  }

 private:
  /// Splits the tile's dimensions into the destination's run and the rest.
  void find_runs() {
    run_bytes_ = size_;
    for (int d = extents_.size() - 1; d >= 0; --d) {
      if (extents_[d] == 1) continue;
      if (rows_.empty() && box_.destination.strides_bytes[d] == run_bytes_) {
        run_bytes_ *= extents_[d];
        run_dim_ = d;
      } else {
        rows_.push_back(d);
        runs_ *= extents_[d];
      }
    }
  }

  /// Runs follow each other in the source's order, so that its vectors scatter in even steps.
  Dims image_strides(int64_t pitch) const {
    Dims strides = box_.destination.strides_bytes;
    for (const int d : nearest_first(leading_operand(widest_).strides_bytes)) {
      if (std::ranges::find(rows_, d) == rows_.end()) continue;
      strides[d] = pitch;
      pitch *= extents_[d];
    }
    return strides;
  }

  void lay_out_image() {
    pitch_ = run_bytes_;
    if (runs_ > 1) {
      const Dims trial = image_strides(kTrialPitch);
      const Dims extents = extents_of(widest_);
      pitch_ += choose_padding(choose_run(widest_, extents, trial), extents, trial, size_, run_bytes_,
                               kMostImageBytes / runs_ - run_bytes_);
    }
    image_strides_ = image_strides(pitch_);
  }

  /// Neighbours in the destination run first, then those in the source, and so on in turns.
  void lay_out_grid(const Options& options) {
    std::array orders = {nearest_first(box_.destination.strides_bytes),
                         nearest_first(leading_operand(widest_).strides_bytes)};
    if (options.x2) std::swap(orders[0], orders[1]);
    for (std::vector<int>& order : orders) {
      std::erase_if(order, [&](int d) { return extents_[d] == box_.shape[d]; });
    }
    for (size_t i = 0; i < 2 * orders[0].size(); ++i) {
      const int d = options.x3 ? orders[0][i / 2] : orders[i % 2][i / 2];
      if (std::ranges::find(grid_dims_, d) != grid_dims_.end()) continue;
      const int64_t step = extents_[d] - (i == 0 ? overlap(d, options.seam_bytes) : 0);
      const int64_t last_start = box_.shape[d] - extents_[d];
      grid_dims_.push_back(d);
      grid_.push_back({divisor(ceil_div(last_start, step) + 1), static_cast<uint32_t>(step), last_start});
      blocks_ *= grid_.back().tiles.size;
    }
  }

  /// By how much tiles overlap along `d`, so that no two write parts of one sector.
  int64_t overlap(int d, int64_t seam_bytes) {
    const Operand& destination = box_.destination;
    int64_t bits = (residues_[destination.buffer] + destination.offset_bytes) | run_bytes_;
    for (int outer = 0; outer < d; ++outer) bits |= destination.strides_bytes[outer];
    if (d != run_dim_ || alignment_of(bits) >= seam_bytes) return 0;
    const int64_t steps = ceil_div(seam_bytes - size_, destination.strides_bytes[d]);
    if (6 * steps > extents_[d]) return 0;
    seam_mask_ = static_cast<uint32_t>(seam_bytes - 1);
    return steps;
  }

  Dims extents_of(const Assignment& part) const {
    Dims extents = extents_;
    extents.back() = std::min(extents.back(), part.shape.back());
    return extents;
  }

  /// Of the starts of an operand's runs, in every tile.
  int64_t alignment(const Operand& operand, const std::vector<int>& rows) const {
    int64_t bits = residues_[operand.buffer] + operand.offset_bytes;
    for (const int d : rows) bits |= operand.strides_bytes[d];
    for (size_t i = 0; i < grid_.size(); ++i) {
      const int64_t stride = operand.strides_bytes[grid_dims_[i]];
      bits |= (grid_[i].tiles.size > 2 ? stride * grid_[i].step : 0) | stride * grid_[i].last_start;
    }
    return alignment_of(bits);
  }

  std::vector<TileDim> tile_dims(const std::vector<int>& rows, const Dims& extents) const {
    std::vector<TileDim> dims;
    dims.reserve(rows.size());
    for (const int d : rows) {
      dims.push_back({divisor(extents[d]), static_cast<uint32_t>(image_strides_[d])});
    }
    return dims;
  }

  uint32_t write_operand(const Operand& operand, int64_t lane_stride, const std::vector<int>& rows) {
    std::vector<int64_t> strides;
    for (const std::vector<int>* dims : {&std::as_const(grid_dims_), &rows}) {
      for (const int d : *dims) strides.push_back(operand.strides_bytes[d]);
    }
    return writer_.append_operand(operand, lane_stride, strides);
  }

  uint32_t write_part(const Assignment& part) {
    const Dims extents = extents_of(part);
    const TileRun run = choose_run(part, extents, image_strides_);
    Arguments arguments{static_cast<uint32_t>(1 + part.inputs.size()),
                        static_cast<uint32_t>(kFirstStrideWord + grid_.size() + run.rows.size()),
                        write_operand(part.outputs[0], 0, run.rows), 0};
    std::vector<BodyInput> inputs;
    for (const Operand& input : part.inputs) {
      const int64_t lane_stride = input.strides_bytes[run.lane_dim];
      write_operand(input, lane_stride, run.rows);
      inputs.push_back({input.dtype, input_access(input, lane_stride, run.lanes,
                                                  alignment(input, run.rows), residues_)});
    }
    arguments.constants_at = writer_.append(part.constants());
    const Body body = Body::of(part, /*is_tiled=*/true, run.lanes, Access::kAligned, std::move(inputs));
    if (&part == &widest_) {
      widest_body_ = fmt::format("{} along {} elements", to_string(body), run.length);
    }

    const int64_t items = product(extents) / run.length * run.groups() * run.group;
    const int64_t warps = std::min<int64_t>(
        ceil_div(items, kWarpThreads * (box_.parts.size() > 1 ? body.unroll() : 1)), kBlockWarps);
    uint32_t wraps = 0;
    for (int64_t bit = 0; bit < 32; bit += run.inner) wraps |= 1U << bit;
    const int64_t offset = part.outputs[0].offset_bytes - box_.destination.offset_bytes;
    const uint32_t at =
        writer_.append(TilePart{.arguments = arguments,
                                .body = 0,
                                .first_warp = next_warp_,
                                .warps = static_cast<uint32_t>(warps),
                                .items = static_cast<uint32_t>(items),
                                .group = divisor(run.group),
                                .rank = static_cast<uint32_t>(run.rows.size()),
                                .run_length = static_cast<int32_t>(run.length),
                                .inner = divisor(run.inner),
                                .inner_step = static_cast<uint32_t>(run.inner_step),
                                .outer_step = static_cast<uint32_t>(run.outer_step),
                                .wraps = wraps,
                                .image_offset = static_cast<uint32_t>(kImageMargin + offset)},
                       tile_dims(run.rows, extents));
    writer_.refer_to(body, at + offsetof(TilePart, body));
    next_warp_ = (next_warp_ + warps) % kBlockWarps;
    return at;
  }

  const TiledBox& box_;
  Residues residues_;
  TableWriter& writer_;
  int64_t size_;
  Dims extents_;
  const Assignment& widest_;
  std::string widest_body_;

  int64_t run_bytes_ = 0;
  /// The outermost dimension of the destination's run, if it has any.
  int run_dim_ = -1;
  std::vector<int> rows_;
  int64_t runs_ = 1;
  int64_t pitch_ = 0;
  Dims image_strides_;

  std::vector<int> grid_dims_;
  std::vector<GridDim> grid_;
  int64_t blocks_ = 1;
  uint32_t seam_mask_ = 0;
  uint32_t next_warp_ = 0;
};

}  // namespace

void write_tile_job(const TiledBox& box, Residues residues, int64_t tile_bytes,
                    const Options& options, TableWriter& writer) {
  TileJobWriter(box, residues, tile_bytes, options, writer).write();
}

}  // namespace restride::gpu
