// Quantizes and dequantizes rows of a model's weights, with the bits that the formulas for that
// give.

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/weights.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "backends/cpu/kernels/float_vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

#ifdef RESTRIDE_HAS_FLOAT_VECTORS

using runtime::WeightRow;
using Codes = WeightRow::Codes;

/// A vector's worth, each in the low bits of its lane.
HWY_INLINE WordVector load_nibbles(const uint8_t* from) {
  const hn::Half<WordTag> half;
  const auto bytes = hn::PromoteTo(half, load_any(hn::Rebind<uint8_t, decltype(half)>(), from));
  const auto pairs = hn::PromoteTo(hn::ScalableTag<uint64_t>(), bytes);
  return hn::BitCast(WordTag(), pairs | hn::ShiftLeft<28>(pairs)) & hn::Set(WordTag(), 15);
}

template <Codes kCodes>
HWY_INLINE FloatVector load_codes(const uint8_t* row, int64_t column) {
  const FloatTag floats;
  if constexpr (kCodes == Codes::kNibbles) {
    return hn::ConvertTo(floats, hn::BitCast(IntTag(), load_nibbles(row + column / 2)));
  } else if constexpr (kCodes == Codes::kE2M1) {
    alignas(64) static constexpr std::array<float, 16> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const WordVector codes = load_nibbles(row + column / 2);
    const auto picks = hn::IndicesFromVec(floats, codes & hn::Set(WordTag(), 7));
    return hn::CopySignToAbs(hn::TableLookupLanes(hn::Load(floats, kMagnitudes.data()), picks),
                             hn::BitCast(floats, hn::ShiftLeft<28>(codes)));
  } else if constexpr (kCodes == Codes::kE4M3) {
    // With its bits in a float16, a code is 256 times too small, and NaN is 480.
    const hn::Rebind<int16_t, FloatTag> words;
    const auto wide = hn::PromoteTo(words, load_any(hn::Rebind<int8_t, FloatTag>(), row + column));
    const auto half = hn::AndNot(hn::Set(words, 0x4000), hn::ShiftLeft<7>(wide));
    const FloatVector value =
        hn::PromoteTo(floats, hn::BitCast(HalfTag(), half)) * hn::Set(floats, 256);
    return hn::IfThenElse(hn::Abs(value) == hn::Set(floats, 480), hn::Set(floats, NAN), value);
  } else {
    using Byte = std::conditional_t<kCodes == Codes::kInt8, int8_t, uint8_t>;
    auto codes = hn::PromoteTo(IntTag(), load_any(hn::Rebind<Byte, FloatTag>(), row + column));
    if constexpr (kCodes == Codes::kLowNibbles) codes = codes & hn::Set(IntTag(), 15);
    if constexpr (kCodes == Codes::kHighNibbles) codes = hn::ShiftRight<4>(codes);
    return hn::ConvertTo(floats, codes);
  }
}

/// Two vectors. Any NaN among them is one that rounding leaves a NaN.
template <RowType kType>
HWY_INLINE void store_pair(FloatVector first, FloatVector second, uint8_t* to) {
  if constexpr (kType == RowType::kBFloat16) {
    const hn::ScalableTag<uint16_t> halves;
    const auto rounded = [&](FloatVector value) HWY_ATTR {
      const WordVector bits = hn::BitCast(WordTag(), value);
      const WordVector odd = hn::ShiftRight<16>(bits) & hn::Set(WordTag(), 1);
      return hn::BitCast(halves, bits + hn::Set(WordTag(), 0x7FFF) + odd);
    };
    store_any(hn::ConcatOdd(halves, rounded(second), rounded(first)), to);
  } else {
    store_floats(first, kType, to);
    store_floats(second, kType, to + kLanes * tasks::bits_of(kType) / 8);
  }
}

template <Codes kCodes, RowType kType>
HWY_FLATTEN void decode_row(const WeightRow& given) {
  const WeightRow row = given;  // so that no store can change it
  const FloatTag floats;
  FloatVector scale = hn::Zero(floats);
  FloatVector zero = hn::Set(floats, row.implied_zero);
  int64_t group = 0;
  int64_t end = 0;
  const auto decode = [&](int64_t column) HWY_ATTR {
    if (column == end) {
      const float own = row.scales[group];
      scale = hn::Set(floats, HWY_UNLIKELY(std::isnan(own)) ? NAN : own);
      if (row.zeros != nullptr) zero = hn::Set(floats, row.implied_zero + row.zeros[group]);
      end = ++group * row.group_size - row.skipped;
    }
    return (load_codes<kCodes>(row.codes, column) - zero) * scale;
  };
  for (int64_t column = 0; column < row.width; column += int64_t{2} * kLanes) {
    const FloatVector first = decode(column);
    store_pair<kType>(first, decode(column + kLanes), row.out + column * tasks::bits_of(kType) / 8);
  }
}

template <Codes kCodes>
void decode_codes(const WeightRow& row) {
  if (row.dtype == DType::kBFloat16) return decode_row<kCodes, RowType::kBFloat16>(row);
  if (row.dtype == DType::kFloat16) return decode_row<kCodes, RowType::kFloat16>(row);
  decode_row<kCodes, RowType::kFloat32>(row);
}

/// Floats without their signs are in the order of their bits, with NaN last.
template <class Bits>
void fold_magnitudes(uint8_t* most, const uint8_t* row, int64_t width) {
  const hn::ScalableTag<Bits> tag;
  const auto without_sign = hn::Set(tag, hwy::LimitsMax<Bits>());
  for (int64_t at = 0; at < width * int64_t{sizeof(Bits)}; at += HWY_MAX_BYTES) {
    store_any(hn::Max(load_any(tag, most + at), load_any(tag, row + at) & without_sign), most + at);
  }
}

template <RowType kType>
void encode_row(uint8_t* codes, const uint8_t* row, const float* factors, int64_t width) {
  const FloatTag floats;
  const WordTag words;
  constexpr float kLeastNormal = 0x1p-6F;
  for (int64_t column = 0; column < width; column += kLanes) {
    const FloatVector value = load_floats<kType>(row + column * tasks::bits_of(kType) / 8) *
                              hn::Set(floats, factors[column >> WeightRow::kBlockShift]);
    const FloatVector size = hn::Abs(value);
    // Adding a power of two whose last place is the code's makes the processor round to that.
    const WordVector power = hn::BitCast(words, hn::Max(size, hn::Set(floats, kLeastNormal))) &
                             hn::Set(words, 0x7F800000);
    const WordVector anchor = power + hn::Set(words, 20 << 23);
    const WordVector steps = hn::BitCast(words, size + hn::BitCast(floats, anchor)) - anchor;
    const WordVector code = steps + hn::ShiftRight<20>(power) -
                            hn::Set(words, std::bit_cast<uint32_t>(kLeastNormal) >> 20);
    const WordVector sign = hn::ShiftRight<24>(hn::BitCast(words, value)) & hn::Set(words, 0x80);
    store_any(hn::TruncateTo(hn::Rebind<uint8_t, FloatTag>(), code | sign), codes + column);
  }
}

void add_kernels(Kernels& kernels) {
  kernels.weights.fold_magnitudes = [](uint8_t* most, const uint8_t* row, int64_t width,
                                       DType dtype) {
    (dtype == DType::kFloat32 ? fold_magnitudes<int32_t> : fold_magnitudes<int16_t>)(most, row,
                                                                                     width);
  };
  kernels.weights.encode = [](uint8_t* codes, const uint8_t* row, const float* factors,
                              int64_t width, DType dtype) {
    if (dtype == DType::kBFloat16)
      return encode_row<RowType::kBFloat16>(codes, row, factors, width);
    if (dtype == DType::kFloat16) return encode_row<RowType::kFloat16>(codes, row, factors, width);
    encode_row<RowType::kFloat32>(codes, row, factors, width);
  };
  kernels.weights.decode = [](const WeightRow& row) {
    constexpr std::array kDecoders = {
        decode_codes<Codes::kE4M3>,       decode_codes<Codes::kInt8>,
        decode_codes<Codes::kUInt8>,      decode_codes<Codes::kNibbles>,
        decode_codes<Codes::kE2M1>,       decode_codes<Codes::kLowNibbles>,
        decode_codes<Codes::kHighNibbles>};
    kDecoders.at(static_cast<size_t>(row.kind))(row);
  };
}

#else

void add_kernels(Kernels& /*kernels*/) {}

#endif

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_weight_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
