// Embedding lookup. A *panel* of a bag's columns is summed in vector registers, while
// the same columns of later ids' rows are on their way.

#include <algorithm>

#include "backends/cpu/kernels/targets.h"
#include "backends/cpu/solo.h"
#include "core/arithmetic.h"
#include "tasks/lookup_arguments.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/lookup.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "backends/cpu/kernels/float_vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

#ifdef RESTRIDE_HAS_FLOAT_VECTORS

/// With AVX2 a few of the sums then live on the stack, which costs less than finding each row
/// twice.
constexpr int kPanelColumns = 128;
constexpr int kMostVectors = kPanelColumns / kLanes;
/// Enough to cover a walk of the page tables and a read from memory.
constexpr int64_t kLinesAhead = 160;
constexpr int64_t kBurstIds = 32;

/// Panels come in a few sizes. This is the step to the next.
constexpr int vectors_added(int vectors) { return vectors < 2 ? 1 : (vectors < 8 ? 2 : 4); }

struct Panel {
  const tasks::LookupArguments& task;
  const tasks::Feature& feature;
  int64_t column;
  int64_t ids_ahead;
};

template <RowType kType>
class RowReader {
 public:
  explicit RowReader(tasks::Float8Format float8) : float8_(float8) {}

  HWY_INLINE FloatVector read(const uint8_t* from) const {
    if constexpr (tasks::is_quantized(kType)) {
      return codes_.read(from);
    } else if constexpr (kType == RowType::kFloat8) {
      return read_float8(from);
    } else {
      return load_floats<kType>(from);
    }
  }

 private:
  /// Subnormal codes take their own way, because a subnormal float32 can stall a multiplication.
  HWY_INLINE FloatVector read_float8(const uint8_t* from) const {
    const IntTag tag;
    const auto code = hn::PromoteTo(tag, hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), from));
    const auto magnitude = code & hn::Set(tag, 0x7F);
    const int mantissa_bits = 7 - float8_.exponent_bits;
    const auto normal = hn::ShiftLeftSame(magnitude, float8_.shift()) +
                        hn::Set(tag, (127 - float8_.exponent_bias) << 23);
    const auto smallest = std::bit_cast<float>((128 - float8_.exponent_bias - mantissa_bits) << 23);
    const FloatVector subnormal =
        hn::ConvertTo(FloatTag(), magnitude) * hn::Set(FloatTag(), smallest);
    const auto value = hn::IfThenElse(magnitude < hn::Set(tag, 1 << mantissa_bits),
                                      hn::BitCast(tag, subnormal), normal);
    return hn::BitCast(FloatTag(), value | hn::ShiftLeft<24>(code ^ magnitude));
  }

  CodeReader<std::min(tasks::bits_of(kType), 8)> codes_;
  tasks::Float8Format float8_;
};

/// Fetches the rows of `ids` in one short loop. Walks of the page tables overlap only while their
/// prefetches are in the processor's window together, which a row's arithmetic would fill.
template <int kBytes>
HWY_INLINE void fetch_rows(const tasks::Feature& feature, uintptr_t base, tasks::Ints ids,
                           tasks::Range range, int64_t last_byte) {
  for (int64_t i = range.begin; i < range.end; ++i) {
    const uintptr_t address = base + feature.row_of(ids[i]) * feature.pitch;
    for (int64_t at = 0; at < kBytes; at += kLineBytes) {
      const bool is_early = at + 2 * kLineBytes <= kBytes;
      __builtin_prefetch(std::bit_cast<void*>(address + (is_early ? at : std::min(at, last_byte))));
    }
    // A header's worth after whole lines seldom starts another: rows are mostly aligned to that.
    if constexpr (kBytes % kLineBytes != 4)
      __builtin_prefetch(std::bit_cast<void*>(address + last_byte));
  }
}

/// The loop over ids makes no call, which would send the sums to the stack.
template <RowType kType, int kVectors>
void pool_panel(const Solo& team, const Panel& panel, tasks::Range bags, uint8_t* out) {
  constexpr int kHeader = tasks::header_bytes(kType);
  constexpr int kStep = kLanes * tasks::bits_of(kType) / 8;
  constexpr int kBytes = kVectors * kStep;
  constexpr float kOne = 1;
  const tasks::LookupArguments& task = panel.task;
  const tasks::Feature feature = panel.feature;
  const tasks::Ints ids = task.bag.ids;
  const float* const weights = task.bag.weights != nullptr ? task.bag.weights : &kOne;
  const int64_t weight_mask = task.bag.weights != nullptr ? -1 : 0;
  const int64_t at = tasks::row_bytes(kType, panel.column);
  const int64_t spare_bytes = feature.readable_bytes - at - kBytes;
  // All rows but the last few have room, and a division would cost as much as a bag.
  int64_t roomy_rows = feature.num_rows;
  while (roomy_rows > 0 && (roomy_rows - 1) * feature.pitch > spare_bytes) --roomy_rows;
  // Whole vectors are read, so the others come from a copy where that is harmless.
  std::array<uint8_t, 2 * kBytes> tail;  // NOLINT(*-member-init)
  if (roomy_rows < feature.num_rows) {
    const int64_t first = roomy_rows * feature.pitch + at;
    tail.fill(0);
    std::memcpy(tail.data(), feature.rows + first, feature.readable_bytes - first);
  }
  const int64_t ahead = panel.ids_ahead;
  // The bags before these have fetched the first rows.
  const auto past = [&](int64_t bag) {
    return std::clamp<int64_t>(task.pools ? task.offsets[bag] : bag, 0, task.num_ids) + ahead;
  };
  int64_t fetched = past(bags.begin);
  const int64_t fetch_end = std::min(past(bags.end), task.num_ids);
  const uintptr_t fetch_base = reinterpret_cast<uintptr_t>(feature.rows) + at - kHeader;
  const int64_t columns = std::min<int64_t>(feature.width - panel.column, kVectors * kLanes);
  // Vectors past the columns repeat the last one, and so touch no more of memory.
  const int64_t last_vector = (columns - 1) / kLanes * kStep;
  const RowType out_type = task.out.type;
  const int64_t out_size = tasks::bits_of(out_type) / 8;
  const RowReader<kType> reader(task.bag.float8);
  alignas(64) std::array<uint8_t, kVectors * kLanes * 4> spare;  // NOLINT(*-member-init)

  for (int64_t bag = bags.begin; bag < bags.end; ++bag, out += task.out_pitch * out_size) {
    const tasks::Range range = task.ids_of(team, bag);
    int64_t bad = -1;
    std::array<FloatVector, kVectors> sums;  // NOLINT(*-member-init)
    HWY_UNROLL(16)
    for (FloatVector& sum : sums) sum = hn::Zero(FloatTag());
    for (int64_t i = range.begin; i < range.end; ++i) {
      if (HWY_UNLIKELY(fetched <= i + ahead)) {
        const tasks::Range next{fetched, std::min(fetched + kBurstIds, fetch_end)};
        fetch_rows<kBytes + kHeader>(feature, fetch_base, ids, next,
                                     kHeader + last_vector + kStep - 1);
        fetched = next.end == fetch_end ? INT64_MAX : next.end;
      }
      const uint64_t number = feature.row_of(ids[i]);
      const uint8_t* values = nullptr;
      if (HWY_LIKELY(number < static_cast<uint64_t>(roomy_rows))) {
        values = feature.rows + at + number * feature.pitch;
      } else if (number < static_cast<uint64_t>(feature.num_rows)) {
        values = tail.data() + (number - roomy_rows) * feature.pitch;
      } else {
        if (ids[i] != -1) bad = i;
        continue;
      }
      FloatVector scale = hn::Set(FloatTag(), weights[i & weight_mask]);
      FloatVector bias = scale;
      if constexpr (kHeader > 0) {
        const auto pairs = hn::Set(hn::Repartition<uint32_t, HalfTag>(),
                                   read_as<uint32_t>(feature.rows + number * feature.pitch));
        const FloatVector both = scale * hn::PromoteTo(FloatTag(), hn::BitCast(HalfTag(), pairs));
        scale = hn::DupEven(both);
        bias = hn::DupOdd(both);
      }
      HWY_UNROLL(16)
      for (int v = 0; v < kVectors; ++v) {
        const bool is_used = v <= kVectors - vectors_added(kVectors - 1);
        const int64_t step = is_used ? v * kStep : std::min<int64_t>(v * kStep, last_vector);
        sums[v] =
            hn::MulAdd(scale, reader.read(values + step), kHeader > 0 ? sums[v] + bias : sums[v]);
      }
    }
    const FloatVector factor =
        hn::Set(FloatTag(), tasks::pooling_factor(feature.is_mean, range.size()));
    uint8_t* const target = columns == kVectors * kLanes ? out : spare.data();
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) {
      store_floats(CodeReader<std::min(tasks::bits_of(kType), 8)>::in_order(sums[v] * factor),
                   out_type, target + v * kLanes * out_size);
    }
    if (target != out) std::memcpy(out, target, columns * out_size);
    if (bad >= 0) task.report_id(team, panel.feature, bad);
  }
}

using PanelFn = void (*)(const Solo&, const Panel&, tasks::Range, uint8_t*);

/// The narrowest that has the columns.
template <RowType kType, int kVectors = 1>
PanelFn panel_for(int64_t columns) {
  if constexpr (kVectors < kMostVectors) {
    constexpr int kNext = kVectors + vectors_added(kVectors);
    if (columns > kVectors * kLanes) return panel_for<kType, kNext>(columns);
  }
  return pool_panel<kType, kVectors>;
}

PanelFn find_panel(RowType type, int64_t columns) {
  PanelFn found = nullptr;
  tasks::visit_row_type(type, [&]<RowType kType>() { found = panel_for<kType>(columns); });
  return found;
}

/// A table that fits the L2 cache, and of which nearly every row is wanted, arrives sooner in order
/// than row by row. These are loads, because a processor drops so many prefetches.
void read_if_small(const tasks::LookupArguments& task, const tasks::Feature& feature) {
  constexpr int64_t kMostBytes = 512 * kKiB;
  constexpr int64_t kLeastUsesOfRow = 4;
  const int64_t bytes = std::min(feature.num_rows * feature.pitch, feature.readable_bytes);
  if (bytes > kMostBytes || task.num_ids < kLeastUsesOfRow * feature.num_rows * task.num_features)
    return;
  const volatile uint8_t* const rows = feature.rows;
  for (int64_t at = 0; at < bytes; at += kLineBytes) static_cast<void>(rows[at]);
}

void pool_batch(const Solo& team, const tasks::LookupArguments& task,
                const tasks::LookupBatch& batch) {
  const tasks::Feature& feature = batch.feature;
  if (feature.width == 0) return;
  if (task.pools && batch.bags.begin + batch.row_shift == 0) read_if_small(task, feature);
  const int64_t whole_panels = (feature.width - 1) / kPanelColumns;
  const PanelFn whole = find_panel(feature.type, kPanelColumns);
  const PanelFn rest = find_panel(feature.type, feature.width - whole_panels * kPanelColumns);
  const int64_t ids_ahead =
      std::clamp<int64_t>(kLinesAhead * kLineBytes / (feature.pitch + kLineBytes), 8, 40);
  // The panels of a row should follow each other while its page and lines are at hand.
  const int64_t step = whole_panels == 0 ? batch.bags.size() : (task.pools ? 1 : 8);
  for (int64_t first = batch.bags.begin; first < batch.bags.end; first += step) {
    for (int64_t p = 0; p <= whole_panels; ++p) {
      const int64_t column = p * kPanelColumns;
      (p < whole_panels ? whole : rest)(team, {task, feature, column, ids_ahead},
                                        {first, std::min(first + step, batch.bags.end)},
                                        task.out.address(task.place_of(batch, first) + column));
    }
  }
}

void lookup(const Solo& team, const tasks::LookupArguments& task, int64_t item) {
  const auto pool = [&](const tasks::LookupBatch& batch) { pool_batch(team, task, batch); };
  task.pools ? pool(task.pooled_batch(team, item)) : task.for_each_unpooled_batch(team, item, pool);
}

void add_kernels(Kernels& kernels) { kernels.lookup = lookup; }

#else

void add_kernels(Kernels& /*kernels*/) {}

#endif

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_lookup_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
