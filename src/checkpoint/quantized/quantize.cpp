#include <algorithm>
#include <cmath>

#include "checkpoint/quantized/block_grid.h"
#include "checkpoint/quantized/block_moves.h"
#include "checkpoint/quantized/codec.h"
#include "checkpoint/transfer/boxes.h"
#include "restride/ops/ops.h"

namespace restride::checkpoint {
namespace {

/// Works on a tile at a time. On the CPU that is one row of blocks, which stays in the cache, or a
/// part of a very long one. A GPU takes several, since each of its calls costs as much as a row.
class Quantizer {
 public:
  Quantizer(const EncodedWeight& recipe, FetchBox fetch)
      : recipe_(recipe),
        fetch_(fetch),
        blocks_(recipe.input.shape),
        grid_(blocks_.blocks_of(Box::whole(recipe.input.shape)).shape) {}

  void write_codes(const Box& box, const Tensor& out) const {
    for_each_tile(blocks_.blocks_of(box), out.device(), [&](const Box& blocks) {
      const Box tile = blocks_.elements_of(blocks);
      const Tensor values = fetch_(recipe_.input, tile, out.device());
      const Tensor factors = find_factors(values, blocks.shape);
      const Box wanted = *overlap(tile, box);
      encode(wanted, part(out, box, wanted), part(values, tile, wanted), factors);
      const std::vector<float> scales = scales_of(factors);
      const int64_t width = blocks.shape.back();
      for (int64_t row = 0; row < std::ssize(scales) / width; ++row) {
        recipe_.found->put(number_of(blocks) + row * grid_.back(),
                           std::span(scales).subspan(row * width, width));
      }
    });
  }

  void write_scales(const Box& box, const Tensor& out) const {
    const Tensor on_host = empty(box.shape, DType::kFloat32);
    for_each_tile(box, Device(), [&](const Box& blocks) {
      const std::span scales(static_cast<float*>(part(on_host, box, blocks).data_ptr()),
                             blocks.shape.back());
      if (recipe_.found->take(number_of(blocks), scales)) return;
      const Box tile = blocks_.elements_of(blocks);
      const Tensor values = fetch_(recipe_.input, tile, out.device());
      std::ranges::copy(scales_of(find_factors(values, blocks.shape)), scales.begin());
    });
    copy(out, on_host);
  }

 private:
  /// A tile has at most 2^21 elements.
  static constexpr int64_t kTileBlocks = 128;

  static Tensor part(const Tensor& tensor, const Box& held, const Box& wanted) {
    return {tensor.storage(), local_view(tensor.layout(), plan::to_region(held), wanted),
            tensor.dtype()};
  }

  static void for_each_tile(const Box& blocks, Device device, FunctionRef<void(const Box&)> visit) {
    const int64_t rows = device == Device() ? 1 : blocks.shape[blocks.shape.size() - 2];
    const Slabs tiles(blocks, std::min(rows * blocks.shape.back(), kTileBlocks));
    for (int64_t i = 0; i < tiles.count(); ++i) visit(tiles[i]);
  }

  int64_t number_of(const Box& blocks) const {
    return dot(blocks.start, Layout::contiguous(grid_).strides());
  }

  static uint8_t* row_of(const Tensor& tile, int64_t row) {
    return static_cast<uint8_t*>(tile.data_ptr()) +
           row * tile.strides()[tile.ndim() - 2] * itemsize(tile.dtype());
  }

  void encode(const Box& box, const Tensor& codes, const Tensor& values,
              const Tensor& factors) const {
    static_assert(kFp8Block == 1 << runtime::WeightRow::kBlockShift);
    const int64_t width = box.shape.back();
    const runtime::WeightKernels* const kernels = row_kernels_for(values, width);
    if (kernels != nullptr && box.start.back() % kFp8Block == 0 && codes.strides().back() == 1) {
      for (int64_t row = 0; row < codes.numel() / width; ++row) {
        kernels->encode(row_of(codes, row), row_of(values, row),
                        static_cast<const float*>(factors.data_ptr()), width, values.dtype());
      }
      return;
    }
    FloatFormula formula;
    const plan::Formula whole = formula.finish(
        formula.apply(Pointwise::kMul, formula.load(0, values), formula.load(1, factors)),
        codes.dtype());
    for_each_block_run(box, blocks_.block(), {{codes, values}, {factors}},
                       [&](const BlockViews& run) {
                         run_formula(whole, run.fine[0].shape(),
                                     std::array{run.fine[0], run.fine[1], run.coarse[0]});
                       });
  }

  /// The largest magnitude in each column of each row of blocks, which reads the tile in order.
  static Tensor fold_columns(const Tensor& values, const Dims& shape) {
    if (const runtime::WeightKernels* const kernels = row_kernels_for(values, shape.back())) {
      Tensor columns = zeros(shape, values.dtype());
      for (int64_t row = 0; row < values.numel() / shape.back(); ++row) {
        kernels->fold_magnitudes(row_of(columns, 0), row_of(values, row), shape.back(),
                                 values.dtype());
      }
      return columns;
    }
    Tensor columns = empty(shape, DType::kFloat32, values.device());
    FloatFormula formula;
    const int magnitude = formula.apply(Pointwise::kAbs, formula.load(0, values));
    const plan::Formula whole = formula.finish(formula.largest(magnitude), DType::kFloat32);
    Dims block = Dims::filled(shape.size(), 1);
    block[shape.size() - 2] = kFp8Block;
    for_each_block_run(Box::whole(values.shape()), block, {{values}, {columns}},
                       [&](const BlockViews& run) {
                         const Tensor rows_last = run.fine[0].transpose(-3, -1);
                         run_formula(whole, rows_last.shape(),
                                     std::array{run.coarse[0].transpose(-3, -1), rows_last},
                                     /*reduced_dims=*/1);
                       });
    return columns;
  }

  static Tensor find_factors(const Tensor& values, const Dims& blocks) {
    Box of_columns = Box::whole(blocks);
    of_columns.shape.back() = values.shape().back();
    Dims block = Dims::filled(blocks.size(), 1);
    block.back() = kFp8Block;
    const Tensor columns = fold_columns(values, of_columns.shape);
    FloatFormula across;
    const plan::Formula whole =
        across.finish(across.fp8_factor(across.largest(across.load(0, columns))), DType::kFloat32);
    Tensor factors = empty(blocks, DType::kFloat32, values.device());
    for_each_block_run(of_columns, block, {{columns}, {factors}}, [&](const BlockViews& run) {
      run_formula(whole, run.fine[0].shape(), std::array{run.coarse[0], run.fine[0]},
                  /*reduced_dims=*/1);
    });
    return factors;
  }

  std::vector<float> scales_of(const Tensor& factors) const {
    std::vector<float> scales(factors.numel());
    copy(Tensor::wrap(scales.data(), factors.shape(), DType::kFloat32), factors);
    for (float& scale : scales) {
      scale = 1 / scale;
      RESTRIDE_CHECK(std::isfinite(scale),
                     "tensor {} holds inf or NaN, which no scale can stand for; it cannot be "
                     "quantized",
                     quote(recipe_.name));
    }
    return scales;
  }

  const EncodedWeight& recipe_;
  FetchBox fetch_;
  BlockGrid blocks_;
  Dims grid_;
};

}  // namespace

void quantize_box(const EncodedWeight& recipe, const Box& box, const Tensor& out, FetchBox fetch) {
  const Quantizer quantizer(recipe, fetch);
  recipe.gives_scales ? quantizer.write_scales(box, out) : quantizer.write_codes(box, out);
}

}  // namespace restride::checkpoint
