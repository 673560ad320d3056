// Row-wise quantization and its inverse. A row's last vector overlaps the one before it.

#include "tasks/quantize.h"

#include <algorithm>

#include "backends/cpu/kernels/targets.h"
#include "backends/cpu/solo.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/quantize.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "backends/cpu/kernels/float_vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

#ifdef RESTRIDE_HAS_FLOAT_VECTORS

/// Finding a row's scaling is a long chain of dependent steps. Those of several rows overlap.
constexpr int64_t kRowsAtOnce = 8;

constexpr int64_t kQuadLanes = 4 * kLanes;

/// Calls `quad(column)` for four vectors at a time, and then `one(column)` for the rest.
template <class Quad, class One>
HWY_INLINE void for_each_vector(int64_t width, const Quad& quad, const One& one) {
  int64_t column = 0;
  for (; column + kQuadLanes <= width; column += kQuadLanes) quad(column);
  for (; column < width; column += kLanes) one(std::min(column, width - kLanes));
}

/// The low bytes of four vectors' lanes. This takes fewer shuffles than narrowing each vector.
HWY_INLINE auto low_bytes(const std::array<WordVector, 4>& codes) {
  const WordTag tag;
  const hn::ScalableTag<uint8_t> bytes;
  const WordVector mixed = (codes[0] & hn::Set(tag, 0xFF)) | hn::ShiftLeft<8>(codes[1]) |
                           hn::ShiftLeft<16>(codes[2]) | hn::ShiftLeft<24>(codes[3]);
  alignas(16) static constexpr std::array<uint8_t, 16> kTranspose = {0, 4, 8,  12, 1, 5, 9,  13,
                                                                     2, 6, 10, 14, 3, 7, 11, 15};
  alignas(64) static constexpr auto kWordOrder = [] {
    constexpr int kBlocks = kLanes / 4;
    std::array<int32_t, kLanes> order{};
    for (int w = 0; w < kLanes; ++w) order[w] = w % kBlocks * 4 + w / kBlocks;
    return order;
  }();
  const auto by_vector =
      hn::TableLookupBytes(hn::BitCast(bytes, mixed), hn::LoadDup128(bytes, kTranspose.data()));
  return hn::BitCast(bytes, hn::TableLookupLanes(hn::BitCast(tag, by_vector),
                                                 hn::SetTableIndices(tag, kWordOrder.data())));
}

/// `codes` has a byte for each.
template <int kBits, class Bytes>
HWY_INLINE void store_codes(Bytes codes, uint8_t* to) {
  if constexpr (kBits == 8) {
    store_any(codes, to);
  } else {
    const hn::Repartition<std::conditional_t<kBits == 4, uint16_t, uint32_t>, hn::DFromV<Bytes>>
        groups;
    auto packed = hn::BitCast(groups, codes);
    packed = packed | hn::ShiftRight<8 - kBits>(packed);
    if constexpr (kBits == 2) packed = packed | hn::ShiftRight<12>(packed);
    store_any(hn::TruncateTo(hn::Rebind<uint8_t, decltype(groups)>(), packed), to);
  }
}

/// x86's minimum and maximum give their second operand if either is a NaN.
template <RowType kType>
HWY_INLINE std::pair<float, float> find_range(const uint8_t* row, int64_t width) {
  constexpr int kSize = tasks::bits_of(kType) / 8;
  std::array<FloatVector, 2> least = {hn::Set(FloatTag(), tasks::kLargestFloat),
                                      hn::Set(FloatTag(), tasks::kLargestFloat)};
  std::array<FloatVector, 2> most = {hn::Neg(least[0]), hn::Neg(least[0])};
  const auto take = [&](int64_t column, int chain) HWY_ATTR {
    const FloatVector x = load_floats<kType>(row + column * kSize);
    least[chain] = hn::Min(x, least[chain]);
    most[chain] = hn::Max(x, most[chain]);
  };
  for_each_vector(
      width,
      [&](int64_t column) HWY_ATTR {
        for (int v = 0; v < 4; ++v) take(column + v * kLanes, v % 2);
      },
      [&](int64_t column) HWY_ATTR { take(column, 0); });
  return {hn::GetLane(hn::MinOfLanes(FloatTag(), hn::Min(least[0], least[1]))),
          hn::GetLane(hn::MaxOfLanes(FloatTag(), hn::Max(most[0], most[1])))};
}

template <RowType kType, int kBits>
HWY_INLINE void encode_row(const uint8_t* row, int64_t width, tasks::Scaling scaling, uint8_t* to) {
  const FloatTag tag;
  const auto codes_at = [&](int64_t column) HWY_ATTR {
    const FloatVector x = load_floats<kType>(row + column * (tasks::bits_of(kType) / 8));
    const FloatVector exact = (x - hn::Set(tag, scaling.bias)) * hn::Set(tag, scaling.inverse);
    const FloatVector inside =
        hn::Min(hn::Max(exact, hn::Zero(tag)), hn::Set(tag, (1 << kBits) - 1));
    return hn::BitCast(WordTag(), inside + hn::Set(tag, tasks::kRounder));
  };
  for_each_vector(
      width,
      [&](int64_t i) HWY_ATTR {
        store_codes<kBits>(low_bytes({codes_at(i), codes_at(i + kLanes), codes_at(i + 2 * kLanes),
                                      codes_at(i + 3 * kLanes)}),
                           to + (i * kBits >> 3));
      },
      [&](int64_t i) HWY_ATTR {
        store_codes<kBits>(hn::TruncateTo(hn::Rebind<uint8_t, FloatTag>(), codes_at(i)),
                           to + (i * kBits >> 3));
      });
}

template <RowType kType, int kBits>
HWY_FLATTEN void quantize_rows(const Solo& team, const tasks::Quantize& task, tasks::Range rows) {
  constexpr int kSize = tasks::bits_of(kType) / 8;
  const tasks::QuantizedFormat format{kBits, task.format.has_wide_header,
                                      task.format.has_header_first};
  const int64_t width = task.width;
  const int64_t pitch = format.row_bytes(width);
  const int64_t at_once = width <= 1024 ? kRowsAtOnce : 1;
  for (int64_t first = rows.begin; first < rows.end; first += at_once) {
    const int64_t count = std::min(at_once, rows.end - first);
    const uint8_t* const in = task.in.address(first * width);
    uint8_t* const out = task.out + first * pitch;
    std::array<std::pair<float, float>, kRowsAtOnce> ranges;
    for (int64_t r = 0; r < count; ++r)
      ranges[r] = find_range<kType>(in + r * width * kSize, width);
    std::array<tasks::Scaling, kRowsAtOnce> scalings;
    for (int64_t r = 0; r < count; ++r) {
      auto [least, most] = ranges[r];
      if (HWY_UNLIKELY(least == 0)) least = task.least_zero(team, (first + r) * width, width);
      scalings[r] = tasks::choose_scaling<NativeHalf>(format, least, most,
                                                      out + r * pitch + format.header_at(width));
    }
    for (int64_t r = 0; r < count; ++r) {
      encode_row<kType, kBits>(in + r * width * kSize, width, scalings[r],
                               out + r * pitch + format.codes_at());
    }
  }
}

/// Calls `visit.template operator()<type, bits>()`.
template <class Visit>
void visit_formats(RowType type, int bits, const Visit& visit) {
  const auto with_bits = [&]<int kBits> {
    if (type == RowType::kFloat32) return visit.template operator()<RowType::kFloat32, kBits>();
    if (type == RowType::kFloat16) return visit.template operator()<RowType::kFloat16, kBits>();
    visit.template operator()<RowType::kBFloat16, kBits>();
  };
  if (bits == 8) return with_bits.template operator()<8>();
  bits == 4 ? with_bits.template operator()<4>() : with_bits.template operator()<2>();
}

void quantize(const Solo& team, const tasks::Quantize& task, int64_t item) {
  if (task.width < kLanes || task.parts.count > 0) return task.run(team, item);
  visit_formats(task.in.type, task.format.bits, [&]<RowType kType, int kBits> {
    quantize_rows<kType, kBits>(team, task, task.grid[item]);
  });
}

template <RowType kType, int kBits>
HWY_FLATTEN void dequantize_rows(const tasks::Dequantize& task, tasks::Range rows) {
  const tasks::QuantizedFormat format{kBits, task.format.has_wide_header,
                                      task.format.has_header_first};
  const int64_t width = task.width;
  const tasks::Floats out{task.out.data, kType};
  const CodeReader<kBits> reader;
  const uint8_t* row = task.in + rows.begin * format.row_bytes(width);
  for (int64_t number = rows.begin; number < rows.end; ++number, row += format.row_bytes(width)) {
    const tasks::Scaling scaling =
        tasks::read_scaling<NativeHalf>(format, row + format.header_at(width));
    const FloatVector scale = hn::Set(FloatTag(), scaling.scale);
    const FloatVector bias = hn::Set(FloatTag(), scaling.bias);
    const auto decode = [&](int64_t i) HWY_ATTR {
      const FloatVector codes =
          reader.in_order(reader.read(row + format.codes_at() + (i * kBits >> 3)));
      store_floats(hn::MulAdd(codes, scale, bias), out.type, out.address(number * width + i));
    };
    for_each_vector(
        width,
        [&](int64_t i) HWY_ATTR {
          for (int v = 0; v < 4; ++v) decode(i + v * kLanes);
        },
        decode);
  }
}

void dequantize(const Solo& team, const tasks::Dequantize& task, int64_t item) {
  if (task.width < kLanes) return task.run(team, item);
  visit_formats(task.out.type, task.format.bits, [&]<RowType kType, int kBits> {
    dequantize_rows<kType, kBits>(task, task.grid[item]);
  });
}

void add_kernels(Kernels& kernels) {
  kernels.quantize = quantize;
  kernels.dequantize = dequantize;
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

void add_quantize_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
