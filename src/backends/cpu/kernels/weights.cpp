// Dequantizes rows of a model's weights, with the bits that the formulas for that give.

#include <algorithm>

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
    return hn::IfThenElse(hn::Abs(value) == hn::Set(floats, 480), hn::NaN(floats), value);
  } else {
    using Byte = std::conditional_t<kCodes == Codes::kInt8, int8_t, uint8_t>;
    const auto bytes = load_any(hn::Rebind<Byte, FloatTag>(), row + column);
    return hn::ConvertTo(floats, hn::PromoteTo(IntTag(), bytes));
  }
}

template <Codes kCodes, RowType kType>
HWY_FLATTEN void decode_row(const WeightRow& given) {
  const WeightRow row = given;  // so that no store can change it
  int64_t column = 0;
  for (int64_t group = 0; column < row.width; ++group) {
    const FloatVector scale = hn::Set(FloatTag(), row.scales[group]);
    const FloatVector zero =
        hn::Set(FloatTag(), row.implied_zero + (row.zeros != nullptr ? row.zeros[group] : 0));
    const int64_t end = std::min((group + 1) * row.group_size - row.skipped, row.width);
    for (; column < end; column += kLanes) {
      store_floats((load_codes<kCodes>(row.codes, column) - zero) * scale, kType,
                   row.out + column * (tasks::bits_of(kType) / 8));
    }
  }
}

template <Codes kCodes>
void decode_codes(const WeightRow& row) {
  if (row.dtype == DType::kBFloat16) return decode_row<kCodes, RowType::kBFloat16>(row);
  if (row.dtype == DType::kFloat16) return decode_row<kCodes, RowType::kFloat16>(row);
  decode_row<kCodes, RowType::kFloat32>(row);
}

void add_kernels(Kernels& kernels) {
  kernels.decode_weights = [](const WeightRow& row) {
    constexpr std::array kDecoders = {decode_codes<Codes::kE4M3>, decode_codes<Codes::kInt8>,
                                      decode_codes<Codes::kUInt8>, decode_codes<Codes::kNibbles>,
                                      decode_codes<Codes::kE2M1>};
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
