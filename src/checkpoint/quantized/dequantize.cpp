#include <cstring>

#include "checkpoint/mapping/casts.h"
#include "checkpoint/quantized/block_moves.h"
#include "checkpoint/quantized/codec.h"
#include "checkpoint/quantized/unpack.h"
#include "core/numbers/dtype_traits.h"
#include "restride/ops/ops.h"

namespace restride::checkpoint {
namespace {

class Dequantizer {
 public:
  Dequantizer(const DecodedWeight& recipe, const Box& box, Device device, FetchBox fetch)
      : weight_(recipe.weight),
        reorders_(recipe.has_reordered_groups),
        box_(box),
        device_(device),
        fetch_(fetch) {}

  void run(const Tensor& out) const {
    const runtime::WeightKernels* const kernels = row_kernels_for(out, box_.shape[inputs_dim()]);
    const bool by_rows = kernels != nullptr && has_plain_rows();
    // Either way is quick only if it writes along the dimension that it walks.
    const Tensor walked = by_rows ? along_rows(out) : out;
    const bool is_direct = walked.strides().back() == 1 || device_ != Device();
    const Tensor result = is_direct ? walked : empty(walked.shape(), out.dtype());
    by_rows ? decode_rows(*kernels, result) : apply_formula(result);
    if (!is_direct) copy(walked, result);
  }

 private:
  using RowCodes = runtime::WeightRow::Codes;

  /// The dimension of the inputs, along which the groups run. GPTQ and AWQ have it first.
  int inputs_dim() const {
    const bool is_first = weight_.is_transposed && weight_.codes.tensor.dtype == DType::kInt32;
    return is_first ? 0 : box_.shape.size() - 1;
  }

  Tensor along_rows(const Tensor& tensor) const { return tensor.transpose(inputs_dim(), -1); }

  bool has_plain_rows() const {
    const int dim = inputs_dim();
    const DType stored = weight_.codes.tensor.dtype;
    return (box_.start[dim] | block()[dim]) % (runtime::WeightRow::kStep / 2) == 0 &&
           (stored == DType::kFloat8E4M3FN || !is_float8(stored));
  }

  /// As rows of bytes, or of nibbles where they are stored so.
  std::pair<Tensor, RowCodes> row_codes() const {
    using Codes = QuantizedWeight::Codes;
    if (weight_.kind == Codes::kAwq) {
      const Tensor words = stored_of(weight_.codes, box_, device_);
      const Dims bytes = {words.shape()[0], 4 * words.shape()[1]};
      return {contiguous(along_rows(reinterpreted(words, DType::kUInt8, bytes))),
              RowCodes::kLowNibbles};
    }
    if (weight_.bits == 4) {
      const int dim = inputs_dim();
      const FieldAxis axis = weight_.codes.axes[dim];
      const Tensor words = contiguous(along_rows(stored_of(weight_.codes, box_, device_)));
      const int64_t skipped = box_.start[dim] % axis.values / 2 / itemsize(words.dtype());
      return {words.slice(-1, skipped, std::nullopt),
              weight_.kind == Codes::kE2M1 ? RowCodes::kE2M1 : RowCodes::kNibbles};
    }
    const Tensor bytes = contiguous(along_rows(values_of(weight_.codes, box_, device_)));
    if (bytes.dtype() == DType::kFloat8E4M3FN) return {bytes, RowCodes::kE4M3};
    return {bytes, bytes.dtype() == DType::kInt8 ? RowCodes::kInt8 : RowCodes::kUInt8};
  }

  void decode_rows(const runtime::WeightKernels& kernels, const Tensor& out) const {
    const auto [codes, kind] = row_codes();
    const Tensor all_scales = contiguous(along_rows(scales()));
    std::optional<Tensor> zeros;
    if (weight_.zeros)
      zeros = contiguous(along_rows(per_block(*weight_.zeros)).to(DType::kFloat32));
    Dims sides = block();
    Dims start = box_.start;
    std::swap(sides[inputs_dim()], sides.back());
    std::swap(start[inputs_dim()], start.back());
    runtime::WeightRow row{kind,
                           out.dtype(),
                           out.shape().back(),
                           sides.back(),
                           start.back() % sides.back(),
                           static_cast<float>(weight_.implied_zero)};
    Dims rows = out.shape();
    rows.pop_back();
    Dims index = Dims::filled(rows.size(), 0);
    do {
      int64_t first_code = 0;
      int64_t first_value = 0;
      int64_t first_group = 0;
      for (int d = 0; d < rows.size(); ++d) {
        first_code += index[d] * codes.strides()[d] * itemsize(codes.dtype());
        first_value += index[d] * out.strides()[d] * itemsize(out.dtype());
        first_group += (start[d] % sides[d] + index[d]) / sides[d] * all_scales.strides()[d];
      }
      if (weight_.kind == QuantizedWeight::Codes::kAwq) {
        const int64_t output = start[0] % 8 + index[0];
        const int64_t nibble = output / 8 * 8 + output % 8 / 2 + output % 2 * 4;
        first_code = nibble / 2 * row.width;
        row.kind = nibble % 2 == 0 ? RowCodes::kLowNibbles : RowCodes::kHighNibbles;
      }
      row.codes = static_cast<const uint8_t*>(codes.data_ptr()) + first_code;
      row.out = static_cast<uint8_t*>(out.data_ptr()) + first_value;
      row.scales = static_cast<const float*>(all_scales.data_ptr()) + first_group;
      if (zeros) row.zeros = static_cast<const float*>(zeros->data_ptr()) + first_group;
      kernels.decode(row);
    } while (next_index(index, rows));
  }

  void apply_formula(const Tensor& out) const {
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

  Dims block() const {
    Dims sides = weight_.shape;
    for (int d = 0; d < sides.size(); ++d) {
      if (weight_.scales.axes[d].dim >= 0) sides[d] = weight_.scales.axes[d].values;
    }
    if (reorders_) sides[weight_.group_dim] = 1;
    return sides;
  }

  /// With a dimension for each of the weight's.
  Tensor stored_of(const QuantizedField& field, const Box& box, Device device) const {
    const Box stored = field.box_for(box);
    Dims shape = Dims::filled(box.shape.size(), 1);
    for (int d = 0; d < shape.size(); ++d) {
      if (field.axes[d].dim >= 0) shape[d] = stored.shape[field.axes[d].dim];
    }
    shape.back() *= product(stored.shape) / product(shape);  // MXFP4's bytes of one block
    const bool is_exponent = &field == &weight_.scales && field.tensor.dtype == DType::kUInt8;
    return reinterpreted(fetch_(field.tensor, stored, device),
                         is_exponent ? DType::kFloat8E8M0FNU : field.tensor.dtype, shape);
  }

  /// The same, unpacked.
  Tensor values_of(const QuantizedField& field, const Box& box, Device device) const {
    Tensor values = stored_of(field, box, device);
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

}  // namespace

void dequantize_box(const DecodedWeight& recipe, const Box& box, const Tensor& out,
                    FetchBox fetch) {
  Dequantizer(recipe, box, out.device(), fetch).run(out);
  if (out.dtype() != DType::kFloat16) return;
  const Tensor packed = contiguous(out.to(Device()));
  RESTRIDE_CHECK(
      !has_infinity(
          {static_cast<const std::byte*>(packed.data_ptr()), static_cast<size_t>(packed.nbytes())},
          DType::kFloat16),
      "tensor {} holds a value that would become inf as float16; choose a dtype with a wider range",
      quote(recipe.weight.name));
}

}  // namespace restride::checkpoint
