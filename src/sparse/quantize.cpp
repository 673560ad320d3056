#include "sparse/quantize.h"

namespace restride::sparse {
namespace {

constexpr tasks::QuantizedFormat kEightBits{8, /*has_wide_header=*/true};

int64_t count_rows(const Tensor& tensor) {
  int64_t rows = 1;
  for (int d = 0; d + 1 < tensor.ndim(); ++d) rows *= tensor.shape()[d];
  return rows;
}

Dims with_width(Dims shape, int64_t width) {
  shape[shape.size() - 1] = width;
  return shape;
}

tasks::QuantizedFormat with_half_header(const char* op, int64_t bit_rate) {
  RESTRIDE_CHECK(bit_rate == 2 || bit_rate == 4 || bit_rate == 8,
                 "{}: bit_rate is {}; it must be 2, 4 or 8", op, bit_rate);
  return {static_cast<int32_t>(bit_rate)};
}

void check_rows(const TaskCall& call, const Tensor& input) {
  RESTRIDE_CHECK(input.ndim() >= 2,
                 "{}: the input has shape {}; it must have at least 2 dimensions", call.op(),
                 to_string(input.shape()));
}

Tensor quantize(const char* op, const Tensor& input, std::optional<DType> dtype,
                tasks::QuantizedFormat format, Where where) {
  TaskCall call(op, where, {{"input", input}});
  check_rows(call, input);
  if (dtype) call.check_dtype({"the input", input}, *dtype);
  float_type(op, "the input", input.dtype());
  const int64_t multiple = format.has_wide_header ? 1 : 16 / format.bits;
  RESTRIDE_CHECK(input.shape().back() % multiple == 0,
                 "{}: rows have {} columns; at {} bits that must be a multiple of {}", op,
                 input.shape().back(), format.bits, multiple);
  return quantize_rows(call, input, format);
}

Tensor dequantize(const char* op, const Tensor& input, SparseType type,
                  tasks::QuantizedFormat format, Where where) {
  TaskCall call(op, where, {{"input", input}});
  check_rows(call, input);
  call.check_dtype({"the input", input}, DType::kUInt8);
  const int64_t bytes = input.shape().back();
  RESTRIDE_CHECK(bytes >= format.header_bytes(),
                 "{}: rows have {} bytes; their scale and bias alone take {}", op, bytes,
                 format.header_bytes());
  const int64_t width = (bytes - format.header_bytes()) * 8 / format.bits;
  Tensor out = call.result(with_width(input.shape(), width), float_dtype(op, "output_dtype", type));
  if (out.numel() == 0) return out;
  const tasks::Grid grid = call.grid(count_rows(input), bytes + width * itemsize(out.dtype()));
  call.run(tasks::Dequantize{call.read(input), width, format, call.write_floats(out), grid},
           grid.count, input.nbytes() + out.nbytes());
  return out;
}

}  // namespace

Tensor quantize_rows(TaskCall& call, const Tensor& in, tasks::QuantizedFormat format,
                     const Tensor* parts) {
  const int64_t width = in.shape().back();
  const int64_t bytes = format.row_bytes(width) +
                        (parts != nullptr ? (parts->numel() - 2) * format.header_bytes() : 0);
  Tensor out = call.result(with_width(in.shape(), bytes), DType::kUInt8);
  if (out.numel() == 0) return out;
  // A row is read twice, and its scaling takes as long as a few lines.
  const int64_t row_cost = 8 * width + 256;
  const tasks::Grid grid = call.grid(count_rows(in), row_cost);
  call.run(tasks::Quantize{call.read_floats(in), width, format, call.write(out), grid,
                           parts != nullptr ? call.read_boundaries(*parts) : tasks::Boundaries()},
           grid.count, grid.total * row_cost);
  return out;
}

Tensor FloatOrHalfToFused8BitRowwiseQuantized(const Tensor& t, Where where) {
  return quantize("FloatOrHalfToFused8BitRowwiseQuantized", t, std::nullopt, kEightBits, where);
}

Tensor FloatToFused8BitRowwiseQuantized(const Tensor& t, Where where) {
  return quantize("FloatToFused8BitRowwiseQuantized", t, DType::kFloat32, kEightBits, where);
}

Tensor HalfToFused8BitRowwiseQuantized(const Tensor& t, Where where) {
  return quantize("HalfToFused8BitRowwiseQuantized", t, DType::kFloat16, kEightBits, where);
}

Tensor FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(const Tensor& input, int64_t bit_rate,
                                                    Where where) {
  constexpr const char* kOp = "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf";
  return quantize(kOp, input, std::nullopt, with_half_header(kOp, bit_rate), where);
}

Tensor FloatToFusedNBitRowwiseQuantizedSBHalf(const Tensor& input, int64_t bit_rate, Where where) {
  constexpr const char* kOp = "FloatToFusedNBitRowwiseQuantizedSBHalf";
  return quantize(kOp, input, DType::kFloat32, with_half_header(kOp, bit_rate), where);
}

Tensor HalfToFusedNBitRowwiseQuantizedSBHalf(const Tensor& input, int64_t bit_rate, Where where) {
  constexpr const char* kOp = "HalfToFusedNBitRowwiseQuantizedSBHalf";
  return quantize(kOp, input, DType::kFloat16, with_half_header(kOp, bit_rate), where);
}

Tensor Fused8BitRowwiseQuantizedToFloatOrHalf(const Tensor& input, SparseType output_dtype,
                                              bool scale_bias_last, bool quant_padding_float_type,
                                              Where where) {
  return dequantize("Fused8BitRowwiseQuantizedToFloatOrHalf", input, output_dtype,
                    {8, quant_padding_float_type, !scale_bias_last}, where);
}

Tensor Fused8BitRowwiseQuantizedToFloat(const Tensor& input, Where where) {
  return dequantize("Fused8BitRowwiseQuantizedToFloat", input, SparseType::kFp32, kEightBits,
                    where);
}

Tensor Fused8BitRowwiseQuantizedToHalf(const Tensor& input, Where where) {
  return dequantize("Fused8BitRowwiseQuantizedToHalf", input, SparseType::kFp16, kEightBits, where);
}

Tensor FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(const Tensor& input, int64_t bit_rate,
                                                    SparseType output_dtype, bool scale_bias_last,
                                                    Where where) {
  constexpr const char* kOp = "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf";
  tasks::QuantizedFormat format = with_half_header(kOp, bit_rate);
  format.has_header_first = !scale_bias_last;
  return dequantize(kOp, input, output_dtype, format, where);
}

Tensor FusedNBitRowwiseQuantizedSBHalfToFloat(const Tensor& input, int64_t bit_rate, Where where) {
  constexpr const char* kOp = "FusedNBitRowwiseQuantizedSBHalfToFloat";
  return dequantize(kOp, input, SparseType::kFp32, with_half_header(kOp, bit_rate), where);
}

Tensor FusedNBitRowwiseQuantizedSBHalfToHalf(const Tensor& input, int64_t bit_rate, Where where) {
  constexpr const char* kOp = "FusedNBitRowwiseQuantizedSBHalfToHalf";
  return dequantize(kOp, input, SparseType::kFp16, with_half_header(kOp, bit_rate), where);
}

}  // namespace restride::sparse
