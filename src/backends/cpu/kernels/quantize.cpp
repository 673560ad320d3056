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

template <int kBits>
HWY_INLINE void store_codes(hn::Vec<IntTag> codes, uint8_t* to) {
  const hn::Rebind<uint8_t, FloatTag> bytes;
  const auto each = hn::TruncateTo(bytes, hn::BitCast(WordTag(), codes));
  if constexpr (kBits == 8) {
    store_any(each, to);
  } else {
    const hn::Repartition<std::conditional_t<kBits == 4, uint16_t, uint32_t>, decltype(bytes)>
        groups;
    auto packed = hn::BitCast(groups, each);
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
  for (int64_t i = 0; i < width; i += 2 * kLanes) {
    for (int v = 0; v < 2; ++v) {
      const FloatVector x =
          load_floats<kType>(row + std::min(i + v * kLanes, width - kLanes) * kSize);
      least[v] = hn::Min(x, least[v]);
      most[v] = hn::Max(x, most[v]);
    }
  }
  return {hn::GetLane(hn::MinOfLanes(FloatTag(), hn::Min(least[0], least[1]))),
          hn::GetLane(hn::MaxOfLanes(FloatTag(), hn::Max(most[0], most[1])))};
}

template <RowType kType, int kBits>
HWY_FLATTEN void quantize_rows(const Solo& team, const tasks::Quantize& task, tasks::Range rows) {
  constexpr int kSize = tasks::bits_of(kType) / 8;
  const tasks::QuantizedFormat format{kBits, task.format.has_wide_header,
                                      task.format.has_header_first};
  const int64_t width = task.width;
  const int64_t pitch = format.row_bytes(width);
  const FloatVector top = hn::Set(FloatTag(), format.top_code());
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
      const FloatVector bias = hn::Set(FloatTag(), scalings[r].bias);
      const FloatVector inverse = hn::Set(FloatTag(), scalings[r].inverse);
      for (int64_t next = 0; next < width; next += kLanes) {
        const int64_t i = std::min(next, width - kLanes);
        const FloatVector exact =
            (load_floats<kType>(in + (r * width + i) * kSize) - bias) * inverse;
        const FloatVector rounded = hn::Min(hn::Max(exact, hn::Zero(FloatTag())), top) +
                                    hn::Set(FloatTag(), tasks::kRounder);
        store_codes<kBits>(hn::BitCast(IntTag(), rounded),
                           out + r * pitch + format.codes_at() + (i * kBits >> 3));
      }
    }
  }
}

template <int kBits>
void quantize_to(const Solo& team, const tasks::Quantize& task, tasks::Range rows) {
  if (task.in.type == RowType::kFloat32)
    return quantize_rows<RowType::kFloat32, kBits>(team, task, rows);
  if (task.in.type == RowType::kFloat16)
    return quantize_rows<RowType::kFloat16, kBits>(team, task, rows);
  quantize_rows<RowType::kBFloat16, kBits>(team, task, rows);
}

void quantize(const Solo& team, const tasks::Quantize& task, int64_t item) {
  if (task.width < kLanes || task.parts.count > 0) return task.run(team, item);
  if (task.format.bits == 8) return quantize_to<8>(team, task, task.grid[item]);
  if (task.format.bits == 4) return quantize_to<4>(team, task, task.grid[item]);
  quantize_to<2>(team, task, task.grid[item]);
}

template <int kBits>
HWY_FLATTEN void dequantize_rows(const tasks::Dequantize& task, tasks::Range rows) {
  const tasks::QuantizedFormat format{kBits, task.format.has_wide_header,
                                      task.format.has_header_first};
  const int64_t width = task.width;
  const tasks::Floats out = task.out;
  const CodeReader<kBits> reader;
  const uint8_t* row = task.in + rows.begin * format.row_bytes(width);
  for (int64_t number = rows.begin; number < rows.end; ++number, row += format.row_bytes(width)) {
    const tasks::Scaling scaling =
        tasks::read_scaling<NativeHalf>(format, row + format.header_at(width));
    const FloatVector scale = hn::Set(FloatTag(), scaling.scale);
    const FloatVector bias = hn::Set(FloatTag(), scaling.bias);
    for (int64_t next = 0; next < width; next += kLanes) {
      const int64_t i = std::min(next, width - kLanes);
      const FloatVector codes =
          reader.in_order(reader.read(row + format.codes_at() + (i * kBits >> 3)));
      store_floats(hn::MulAdd(codes, scale, bias), out.type, out.address(number * width + i));
    }
  }
}

void dequantize(const Solo& team, const tasks::Dequantize& task, int64_t item) {
  if (task.width < kLanes) return task.run(team, item);
  if (task.format.bits == 8) return dequantize_rows<8>(task, task.grid[item]);
  if (task.format.bits == 4) return dequantize_rows<4>(task, task.grid[item]);
  dequantize_rows<2>(task, task.grid[item]);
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
