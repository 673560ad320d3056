#include "checkpoint/quantized/unpack.h"

#include <numeric>

#include "checkpoint/quantized/block_moves.h"

namespace restride::checkpoint {
namespace {

/// A formula on integers of one dtype.
class BitFormula {
 public:
  explicit BitFormula(DType dtype) : dtype_(dtype) {}

  int load(int source, DType stored) {
    return builder_.cast(builder_.load(source, stored), dtype_);
  }
  int apply(Pointwise op, int a, int b) { return builder_.apply(op, {a, b}, dtype_); }
  int number(int64_t value) { return builder_.constant(encode_element(dtype_, value), dtype_); }
  int masked(int value, int64_t mask) { return apply(Pointwise::kBitwiseAnd, value, number(mask)); }
  int either(int a, int b) { return apply(Pointwise::kBitwiseOr, a, b); }
  /// To the right if `bits` is negative.
  int shifted(int value, int64_t bits) {
    if (bits == 0) return value;
    return apply(bits > 0 ? Pointwise::kBitwiseLeftShift : Pointwise::kBitwiseRightShift, value,
                 number(std::abs(bits)));
  }

  void run(int result, const std::vector<Tensor>& tensors) {
    run_formula(builder_.finish(builder_.cast(result, tensors[0].dtype())), tensors[0].shape(),
                tensors);
  }

 private:
  DType dtype_;
  plan::FormulaBuilder builder_;
};

/// Nibbles along the last dimension: each word becomes one of twice its width, in a dense loop.
void spread_nibbles(const QuantizedWeight& weight, const Tensor& words, const Tensor& out) {
  const bool is_awq = weight.kind == QuantizedWeight::Codes::kAwq;
  const DType narrow = is_awq ? DType::kUInt32 : DType::kUInt8;
  const Dims count = {words.nbytes() / itemsize(narrow)};
  BitFormula bits(is_awq ? DType::kInt64 : DType::kInt32);
  const int word = bits.load(0, narrow);
  int result = 0;
  if (is_awq) {
    // Bytes 0 and 2 have the first four values, and go to the low half. Bytes 1 and 3 have the
    // rest.
    const auto byte = [&](int from, int to) {
      return bits.shifted(bits.masked(word, int64_t{0xFF} << 8 * from), int64_t{8} * (to - from));
    };
    result = bits.either(bits.either(byte(0, 0), byte(2, 1)), bits.either(byte(1, 4), byte(3, 5)));
    result = bits.masked(bits.either(result, bits.shifted(result, 12)), 0x0F0F0F0F0F0F0F0F);
  } else {
    result = bits.masked(bits.either(word, bits.shifted(word, 4)), 0x0F0F);
  }
  if (weight.kind == QuantizedWeight::Codes::kE2M1) {
    result = bits.either(bits.shifted(bits.masked(result, 0x0808), 4),
                         bits.shifted(bits.masked(result, 0x0707), 2));
  }
  bits.run(result, {reinterpreted(out, is_awq ? DType::kInt64 : DType::kInt16, count),
                    reinterpreted(words, narrow, count)});
}

/// A move for each of the values after which the packing repeats.
void extract_fields(int64_t width, const Tensor& words, int dim, const Tensor& out, bool adds_one) {
  const int64_t period = 32 / std::gcd<int64_t>(width, 32);
  const int64_t period_words = period * width / 32;
  for (int64_t lane = 0; lane < period; ++lane) {
    const int64_t first = lane * width / 32;
    const int64_t shift = lane * width % 32;
    const int64_t spans = shift + width > 32 ? 2 : 1;
    const int64_t count = ceil_div(words.shape()[dim] - first - spans + 1, period_words);
    if (count <= 0) continue;
    std::vector tensors = {out.slice(dim, lane, lane + count * period, period)};
    for (int64_t word = first; word < first + spans; ++word) {
      tensors.push_back(words.slice(dim, word, word + count * period_words, period_words));
    }
    BitFormula bits(DType::kInt32);
    const int64_t mask = (int64_t{1} << width) - 1;
    int word = bits.load(0, DType::kInt32);
    const bool adds_to_word = adds_one && 32 % width == 0;
    if (adds_to_word) word = bits.apply(Pointwise::kAdd, word, bits.number(UINT32_MAX / mask));
    int value = bits.shifted(word, -shift);
    if (spans == 2) {
      value = bits.either(bits.masked(value, (int64_t{1} << (32 - shift)) - 1),
                          bits.shifted(bits.load(1, DType::kInt32), 32 - shift));
    }
    if (adds_one && !adds_to_word) value = bits.apply(Pointwise::kAdd, value, bits.number(1));
    bits.run(bits.masked(value, mask), tensors);
  }
}

}  // namespace

Tensor unpacked(const QuantizedWeight& weight, const Tensor& words, int dim, bool adds_one) {
  Dims shape = words.shape();
  shape[dim] = shape[dim] * 8 * itemsize(words.dtype()) / weight.bits;
  const bool is_last = dim == shape.size() - 1 && !adds_one;
  if (is_last && weight.bits == 8) return reinterpreted(words, DType::kUInt8, shape);
  const bool are_floats = weight.kind == QuantizedWeight::Codes::kE2M1;
  Tensor out = empty(shape, are_floats ? DType::kFloat8E4M3FN : DType::kUInt8, words.device());
  if (is_last && weight.bits == 4) {
    spread_nibbles(weight, words, out);
  } else {
    extract_fields(weight.bits, words, dim, out, adds_one);
  }
  return out;
}

}  // namespace restride::checkpoint
