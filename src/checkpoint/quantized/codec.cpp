#include "checkpoint/quantized/codec.h"

#include <cmath>
#include <cstring>

#include "checkpoint/mapping/casts.h"
#include "checkpoint/quantized/block_moves.h"
#include "checkpoint/quantized/unpack.h"
#include "checkpoint/transfer/boxes.h"
#include "restride/ops/ops.h"

namespace restride::checkpoint {
namespace {

/// A formula in float32.
class FloatFormula {
 public:
  int load(int source, const Tensor& tensor) {
    return builder_.cast(builder_.load(source, tensor.dtype()), DType::kFloat32);
  }
  int number(double value) {
    return builder_.constant(encode_element(DType::kFloat32, value), DType::kFloat32);
  }
  int apply(Pointwise op, int a, int b = 0) { return builder_.apply(op, {a, b}, DType::kFloat32); }
  int largest(int value) { return builder_.reduce(Pointwise::kMaximum, value); }
  int if_zero(int value, int then, int otherwise) {
    const int is_zero = builder_.apply(Pointwise::kEq, {value, number(0)}, DType::kBool);
    return builder_.apply(Pointwise::kWhere, {is_zero, then, otherwise}, DType::kFloat32);
  }
  plan::Formula finish(int result, DType dtype) {
    return builder_.finish(builder_.cast(result, dtype));
  }

 private:
  plan::FormulaBuilder builder_;
};

class Dequantizer {
 public:
  Dequantizer(const DecodedWeight& recipe, const Box& box, Device device, FetchBox fetch)
      : weight_(recipe.weight),
        reorders_(recipe.has_reordered_groups),
        box_(box),
        device_(device),
        fetch_(fetch) {}

  void run(const Tensor& out) {
    BlockViews views{{out, values_of(weight_.codes, box_, device_)}, {scales()}};
    if (weight_.zeros) views.coarse.push_back(per_block(*weight_.zeros));
    FloatFormula formula;
    int value = formula.load(0, views.fine[1]);
    if (weight_.kind == QuantizedWeight::Codes::kE2M1) {
      value = formula.apply(Pointwise::kMul, value, formula.number(kE2M1Factor));
    }
    if (weight_.implied_zero != 0) {
      const int zero = formula.number(static_cast<double>(weight_.implied_zero));
      value = formula.apply(Pointwise::kSub, value, zero);
    }
    if (weight_.zeros) {
      value = formula.apply(Pointwise::kSub, value, formula.load(2, views.coarse[1]));
    }
    value = formula.apply(Pointwise::kMul, value, formula.load(1, views.coarse[0]));
    const plan::Formula whole = formula.finish(value, out.dtype());
    for_each_block_run(box_, block(), views, [&](const BlockViews& part) {
      std::vector tensors = part.fine;
      tensors.insert(tensors.end(), part.coarse.begin(), part.coarse.end());
      run_formula(whole, tensors[0].shape(), tensors);
    });
  }

 private:
  Dims block() const {
    Dims sides = weight_.shape;
    for (int d = 0; d < sides.size(); ++d) {
      if (weight_.scales.axes[d].dim >= 0) sides[d] = weight_.scales.axes[d].values;
    }
    if (reorders_) sides[weight_.group_dim] = 1;
    return sides;
  }

  /// With a dimension for each of the weight's, and unpacked.
  Tensor values_of(const QuantizedField& field, const Box& box, Device device) const {
    const Box stored = field.box_for(box);
    Dims shape = Dims::filled(box.shape.size(), 1);
    for (int d = 0; d < shape.size(); ++d) {
      if (field.axes[d].dim >= 0) shape[d] = stored.shape[field.axes[d].dim];
    }
    shape.back() *= product(stored.shape) / product(shape);  // MXFP4's bytes of one block
    const bool is_exponent = &field == &weight_.scales && field.tensor.dtype == DType::kUInt8;
    Tensor values = reinterpreted(fetch_(field.tensor, stored, device),
                                  is_exponent ? DType::kFloat8E8M0FNU : field.tensor.dtype, shape);
    const int dim = field.packed_dim;
    if (dim < 0) return values;
    const bool adds_one =
        &field != &weight_.codes && weight_.zero_kind == QuantizedWeight::Zeros::kLessOne;
    const int64_t skipped = box.start[dim] % field.axes[dim].values;
    return unpacked(weight_, values, dim, adds_one).slice(dim, skipped, skipped + box.shape[dim]);
  }

  /// With reordered groups, each input is a block, and gets the entries of its group.
  Tensor per_block(const QuantizedField& field) const {
    if (!reorders_) return values_of(field, box_, device_);
    const int dim = weight_.group_dim;
    Box of_all_groups = box_;
    of_all_groups.start[dim] = 0;
    of_all_groups.shape[dim] = weight_.shape[dim];
    const Tensor all = contiguous(values_of(field, of_all_groups, Device()));
    const Tensor groups = values_of(*weight_.groups, box_, Device()).to(DType::kInt64);
    const std::span numbers(static_cast<const int64_t*>(groups.data_ptr()), groups.numel());
    Dims shape = all.shape();
    shape[dim] = box_.shape[dim];
    const Tensor picked = empty(shape, all.dtype());
    const int64_t run_bytes = Layout::contiguous(shape).strides()[dim] * itemsize(all.dtype());
    const auto* from = static_cast<const std::byte*>(all.data_ptr());
    auto* to = static_cast<std::byte*>(picked.data_ptr());
    for (int64_t at = 0; at < all.nbytes(); at += all.shape()[dim] * run_bytes) {
      for (const int64_t group : numbers) {
        std::memcpy(to, from + at + group * run_bytes, run_bytes);
        to += run_bytes;
      }
    }
    return picked.to(device_);
  }

  Tensor scales() const {
    Tensor stored = per_block(weight_.scales);
    if (!weight_.global_scale && stored.dtype() == DType::kFloat32) return stored;
    std::vector tensors = {empty(stored.shape(), DType::kFloat32, device_), stored};
    FloatFormula formula;
    int scale = formula.load(0, stored);
    if (weight_.global_scale) {
      tensors.push_back(values_of(*weight_.global_scale, box_, device_));
      scale = formula.apply(weight_.divides ? Pointwise::kDiv : Pointwise::kMul, scale,
                            formula.load(1, tensors[2]));
    }
    run_formula(formula.finish(scale, DType::kFloat32), stored.shape(), tensors);
    return tensors[0];
  }

  const QuantizedWeight& weight_;
  bool reorders_;
  const Box& box_;
  Device device_;
  FetchBox fetch_;
};

/// Works on a tile at a time: one row of blocks, or a part of a very long one.
class Quantizer {
 public:
  Quantizer(const EncodedWeight& recipe, FetchBox fetch)
      : recipe_(recipe), fetch_(fetch), block_(Dims::filled(recipe.input.shape.size(), 1)) {
    block_.back() = block_[block_.size() - 2] = kFp8Block;
    grid_ = blocks_of(Box::whole(recipe.input.shape)).shape;
  }

  void write_codes(const Box& box, const Tensor& out) const {
    for_each_tile(blocks_of(box), [&](const Box& blocks) {
      const Box tile = elements_of(blocks);
      const Tensor values = fetch_(recipe_.input, tile, out.device());
      const Tensor factors = find_factors(tile, values, blocks.shape);
      const Box wanted = *overlap(tile, box);
      FloatFormula formula;
      const plan::Formula whole = formula.finish(
          formula.apply(Pointwise::kMul, formula.load(0, values), formula.load(1, factors)),
          out.dtype());
      const BlockViews views{{part(out, box, wanted), part(values, tile, wanted)}, {factors}};
      for_each_block_run(wanted, block_, views, [&](const BlockViews& run) {
        run_formula(whole, run.fine[0].shape(),
                    std::array{run.fine[0], run.fine[1], run.coarse[0]});
      });
      recipe_.found->put(number_of(blocks), scales_of(factors));
    });
  }

  void write_scales(const Box& box, const Tensor& out) const {
    const Tensor on_host = empty(box.shape, DType::kFloat32);
    for_each_tile(box, [&](const Box& blocks) {
      const std::span scales(static_cast<float*>(part(on_host, box, blocks).data_ptr()),
                             blocks.shape.back());
      if (recipe_.found->take(number_of(blocks), scales)) return;
      const Box tile = elements_of(blocks);
      const Tensor values = fetch_(recipe_.input, tile, out.device());
      std::ranges::copy(scales_of(find_factors(tile, values, blocks.shape)), scales.begin());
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

  static void for_each_tile(const Box& blocks, FunctionRef<void(const Box&)> visit) {
    const Slabs tiles(blocks, std::min(blocks.shape.back(), kTileBlocks));
    for (int64_t i = 0; i < tiles.count(); ++i) visit(tiles[i]);
  }

  int64_t number_of(const Box& blocks) const {
    return dot(blocks.start, Layout::contiguous(grid_).strides());
  }

  Box blocks_of(Box box) const {
    for (int d = 0; d < block_.size(); ++d) {
      const int64_t end = ceil_div(box.start[d] + box.shape[d], block_[d]);
      box.start[d] /= block_[d];
      box.shape[d] = end - box.start[d];
    }
    return box;
  }

  Box elements_of(Box box) const {
    for (int d = 0; d < block_.size(); ++d) {
      box.start[d] *= block_[d];
      box.shape[d] = std::min(box.shape[d] * block_[d], recipe_.input.shape[d] - box.start[d]);
    }
    return box;
  }

  /// What takes each block's largest magnitude to 448, with the roundings of transformers.
  Tensor find_factors(const Box& tile, const Tensor& values, const Dims& blocks) const {
    // Down the columns first, which reads the tile in order.
    const int rows = tile.shape.size() - 2;
    Box of_columns = tile;
    of_columns.shape[rows] = 1;
    const Tensor columns = empty(of_columns.shape, DType::kFloat32, values.device());
    FloatFormula down;
    const Tensor by_column = values.transpose(rows, rows + 1);
    const int magnitude = down.apply(Pointwise::kAbs, down.load(0, values));
    run_formula(down.finish(down.largest(magnitude), DType::kFloat32), by_column.shape(),
                std::array{columns.transpose(rows, rows + 1), by_column}, /*reduced_dims=*/1);

    FloatFormula across;
    const int most = across.largest(across.load(0, columns));
    const int bounded = across.apply(Pointwise::kMaximum, most, across.number(kLeastMagnitude));
    const int factor =
        across.apply(Pointwise::kMul, across.apply(Pointwise::kDiv, across.number(1), bounded),
                     across.number(kLargestCode));
    const plan::Formula whole =
        across.finish(across.if_zero(most, across.number(1), factor), DType::kFloat32);
    Tensor factors = empty(blocks, DType::kFloat32, values.device());
    for_each_block_run(of_columns, block_, {{columns}, {factors}}, [&](const BlockViews& run) {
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
  Dims block_;
  Dims grid_;
};

}  // namespace

void compute_box(const Computed& computed, const Box& box, const Tensor& out, FetchBox fetch) {
  if (const auto* const constant = std::get_if<ElementBytes>(&computed.recipe)) {
    ElementBytes value = *constant;
    return copy(out, Tensor::wrap(value.data(), {}, out.dtype()).expand(out.shape()));
  }
  if (const auto* const encoded = std::get_if<EncodedWeight>(&computed.recipe)) {
    const Quantizer quantizer(*encoded, fetch);
    return encoded->gives_scales ? quantizer.write_scales(box, out)
                                 : quantizer.write_codes(box, out);
  }
  const auto& decoded = std::get<DecodedWeight>(computed.recipe);
  Dequantizer(decoded, box, out.device(), fetch).run(out);
  if (out.dtype() != DType::kFloat16) return;
  const Tensor packed = contiguous(out.to(Device()));
  RESTRIDE_CHECK(
      !has_infinity(
          {static_cast<const std::byte*>(packed.data_ptr()), static_cast<size_t>(packed.nbytes())},
          DType::kFloat16),
      "tensor {} holds a value that would become inf as float16; choose a dtype with a wider range",
      quote(decoded.weight.name));
}

}  // namespace restride::checkpoint
