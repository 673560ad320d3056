#include <cmath>
#include <cstring>
#include <utility>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"
#include "core/numbers/typed_elements.h"
#include "core/small_buffer.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/chain.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

// Elsewhere Highway's float16 conversions do not round to nearest even or keep infinities.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

namespace hn = hwy::HWY_NAMESPACE;
using Op = Link::Op;
using Form = Link::Form;

template <class D>
HWY_INLINE hn::Vec<D> load_lanes(D d, const std::byte* from) {
  const hn::Repartition<uint8_t, D> bytes;
  return hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
}

template <class D>
HWY_INLINE void store_lanes(D /*d*/, std::byte* to, hn::Vec<D> v) {
  const hn::Repartition<uint8_t, D> bytes;
  hn::StoreU(hn::BitCast(bytes, v), bytes, reinterpret_cast<uint8_t*>(to));
}

/// Two vectors of floats, and their conversions.
template <size_t kLanes>
struct Pair {
  using Floats = hn::FixedTag<float, kLanes>;
  using Words = hn::Rebind<uint32_t, Floats>;
  using Vector = hn::Vec<Floats>;

  /// What to add to a float's bits so that their upper half is the nearest even bfloat16.
  static HWY_INLINE hn::Vec<Words> rounding_of(hn::Vec<Words> bits) {
    return hn::Add(hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1)),
                   hn::Set(Words(), 0x7FFF));
  }

  template <Form kForm>
  static HWY_INLINE Vector load_one(const std::byte* from) {
    if constexpr (kForm == Form::kFloat16) {
      return hn::PromoteTo(Floats(), load_lanes(hn::Rebind<hwy::float16_t, Floats>(), from));
    } else if constexpr (kForm == Form::kBFloat16) {
      const auto halves = load_lanes(hn::Rebind<uint16_t, Floats>(), from);
      return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), halves)));
    } else {
      return load_lanes(Floats(), from);
    }
  }

  template <Form kForm>
  static HWY_INLINE void store_one(std::byte* to, Vector v) {
    if constexpr (kForm == Form::kFloat16) {
      const hn::Rebind<hwy::float16_t, Floats> halves;
      store_lanes(halves, to, hn::DemoteTo(halves, v));
    } else if constexpr (kForm == Form::kBFloat16) {
      // Arithmetic has made any NaN quiet, so it survives being cut short.
      const hn::Rebind<uint16_t, Floats> halves;
      const auto bits = hn::BitCast(Words(), v);
      const auto is_number = hn::RebindMask(Words(), hn::Eq(v, v));
      const auto upper =
          hn::ShiftRight<16>(hn::Add(bits, hn::IfThenElseZero(is_number, rounding_of(bits))));
      store_lanes(halves, to,
                  hn::DemoteTo(halves, hn::BitCast(hn::Rebind<int32_t, Floats>(), upper)));
    } else {
      store_lanes(Floats(), to, v);
    }
  }

  template <Form kForm>
  static constexpr int64_t kElementBytes = kForm == Form::kFloat32 || kForm == Form::kSaved ? 4 : 2;

  template <Form kForm>
  static HWY_INLINE Pair load(const std::byte* from) {
    if constexpr (kForm == Form::kPairedBFloat16) {
      auto both = load_lanes(Words(), from);
      // Or GCC loads it again for each half, which is costly where it crosses a cache line.
      asm("" : "+v"(both.raw));
      return {hn::BitCast(Floats(), hn::ShiftLeft<16>(both)),
              hn::BitCast(Floats(), hn::And(both, hn::Set(Words(), 0xFFFF0000)))};
    } else {
      return {load_one<kForm>(from), load_one<kForm>(from + kLanes * kElementBytes<kForm>)};
    }
  }

  template <Form kForm>
  HWY_INLINE void store(std::byte* to) const {
    if constexpr (kForm == Form::kPairedBFloat16) {
      // A NaN made from bfloat16 has nothing in its lower half, so rounding leaves it alone.
      const hn::Repartition<uint16_t, Floats> halves;
      const auto even = hn::BitCast(Words(), a);
      const auto odd = hn::BitCast(Words(), b);
      store_lanes(
          halves, to,
          hn::OddEven(hn::BitCast(halves, hn::Add(odd, rounding_of(odd))),
                      hn::BitCast(halves, hn::ShiftRight<16>(hn::Add(even, rounding_of(even))))));
    } else {
      store_one<kForm>(to, a);
      store_one<kForm>(to + kLanes * kElementBytes<kForm>, b);
    }
  }

  template <Op kOp>
  HWY_INLINE void apply(Pair x) {
    if constexpr (kOp == Op::kLoad || kOp == Op::kLoadProduct) *this = x;
    if constexpr (kOp == Op::kAdd || kOp == Op::kAddProduct) *this = {a + x.a, b + x.b};
    if constexpr (kOp == Op::kSub || kOp == Op::kSubProduct) *this = {a - x.a, b - x.b};
    if constexpr (kOp == Op::kSubFrom) *this = {x.a - a, x.b - b};
    if constexpr (kOp == Op::kMul) *this = {a * x.a, b * x.b};
    if constexpr (kOp == Op::kDiv) *this = {a / x.a, b / x.b};
    if constexpr (kOp == Op::kDivInto) *this = {x.a / a, x.b / b};
  }

  Vector a;
  Vector b;
};

/// Four pairs take half of AVX2's registers, and hide the cost of choosing an op.
constexpr int kGroup = 4;

/// Groups of pairs. A group is `kAcross` pairs side by side in each of `kDown` rows.
struct Area {
  int64_t row;
  int64_t column;
  int64_t groups_down;
  int64_t groups_across;
  /// At that row and column.
  Rows out;
};

/// A link with its arrays at an area's first element.
struct BoundLink {
  void (*handler)();  // a Threaded::Handler
  float number;
  std::array<Rows, 2> arrays;
};

template <size_t kLanes, int kDown, int kAcross>
struct Accumulator {
  using Value = Pair<kLanes>;
  static constexpr int kPairs = kDown * kAcross;
  static constexpr int64_t kWidth = 2 * kLanes;

  template <Op kOp, Form kForm>
  HWY_INLINE void follow(const BoundLink& link, int64_t row, int64_t column) {
    const Cursor<kForm> first(link.arrays[0], row, column);
    const Cursor<kForm> second(link.arrays[1], row, column);
    HWY_UNROLL(4)
    for (int i = 0; i < kPairs; ++i) {
      if constexpr (kOp == Op::kStore) {
        values[i].template store<kForm>(first.at(i));
      } else if constexpr (kForm == Form::kNumber) {
        const auto number = hn::Set(typename Value::Floats(), link.number);
        values[i].template apply<kOp>({number, number});
      } else if constexpr (kForm == Form::kEachRow) {
        // A paired store relies on a NaN having nothing in its lower half.
        const auto own = load_unaligned<float>(first.at(i));
        const auto number = hn::Set(typename Value::Floats(), own == own ? own : NAN);
        values[i].template apply<kOp>({number, number});
      } else {
        Value x = Value::template load<kForm>(first.at(i));
        if constexpr (kOp >= Op::kLoadProduct)
          x.template apply<Op::kMul>(Value::template load<kForm>(second.at(i)));
        values[i].template apply<kOp>(x);
      }
    }
  }

  template <Form kForm>
  struct Cursor {
    static constexpr int64_t kElementBytes = Value::template kElementBytes<kForm>;

    HWY_INLINE Cursor(Rows array, int64_t row, int64_t column)
        : first(array.data), pitch_bytes(array.pitch_bytes) {
      if constexpr (kForm < Form::kNumber) first += row * pitch_bytes + column * kElementBytes;
      if constexpr (kForm == Form::kEachRow) first += row * pitch_bytes;
    }
    HWY_INLINE std::byte* at(int i) const {
      if constexpr (kForm == Form::kSaved) return first + i * sizeof(Value);
      if constexpr (kForm == Form::kEachRow) return first + i / kAcross * pitch_bytes;
      return first + i / kAcross * pitch_bytes + i % kAcross * kWidth * kElementBytes;
    }

    std::byte* first;
    int64_t pitch_bytes;
  };

  std::array<Value, kPairs> values;
};

/// Each link has a function that ends by jumping to the next link's, with the accumulator in the
/// argument registers. Processors predict that far better than the one jump of a switch.
template <class Group, class Indices = std::make_index_sequence<size_t{2} * Group::kPairs>>
struct Threaded;

template <class Group, size_t... kIndex>
struct Threaded<Group, std::index_sequence<kIndex...>> {
  template <size_t>
  using Vector = typename Group::Value::Vector;
  using Handler = void (*)(const BoundLink*, int64_t row, int64_t column, Vector<kIndex>...);

  static HWY_INLINE void start(const BoundLink* link, int64_t row, int64_t column) {
    reinterpret_cast<Handler>(link->handler)(
        link, row, column, Vector<kIndex>(hn::Zero(typename Group::Value::Floats()))...);
  }

  static HWY_INLINE void jump(const BoundLink* link, int64_t row, int64_t column,
                              const Group& group) {
    reinterpret_cast<Handler>(link->handler)(
        link, row, column,
        (kIndex % 2 == 0 ? group.values[kIndex / 2].a : group.values[kIndex / 2].b)...);
  }

  template <Op kOp, Form kForm>
  static void handle(const BoundLink* link, int64_t row, int64_t column,
                     Vector<kIndex>... vectors) {
    Group group;
    (((kIndex % 2 == 0 ? group.values[kIndex / 2].a : group.values[kIndex / 2].b) = vectors), ...);
    if constexpr (kOp == Op::kStore && kForm != Form::kSaved) {
      group.template follow<kOp, kForm>(*link, row, column);
    } else {
      const auto self = link->handler;
      do {
        group.template follow<kOp, kForm>(*link, row, column);
      } while ((++link)->handler == self);
      jump(link, row, column, group);
    }
  }

  template <int kCode>
  static constexpr Handler handler_for() {
    constexpr auto kOp = static_cast<Op>(kCode / Link::kNumForms);
    constexpr auto kForm = static_cast<Form>(kCode % Link::kNumForms);
    if constexpr (kForm < Form::kNumber || kOp < Op::kLoadProduct ||
                  (kOp == Op::kStore && kForm == Form::kSaved)) {
      return handle<kOp, kForm>;
    } else {
      return nullptr;
    }
  }

  template <int... kCode>
  static Handler find(const Link& link, std::integer_sequence<int, kCode...> /*codes*/) {
    static constexpr std::array kHandlers = {handler_for<kCode>()...};
    return kHandlers[Link::code_of(link.op, link.form)];
  }
};

HWY_INLINE BoundLink bind(const Link& link, const Chain& chain, const Area& area) {
  const auto at_area = [&](int index) {
    const Rows array = chain.arrays[index];
    const int64_t element_bytes = link.form == Form::kFloat32 ? 4 : 2;
    const int64_t column = link.form == Form::kEachRow ? 0 : area.column;
    return Rows{array.data + area.row * array.pitch_bytes + column * element_bytes,
                array.pitch_bytes};
  };
  if (link.form == Form::kNumber || link.form == Form::kSaved) return {nullptr, link.number, {}};
  return {
      nullptr, 0, {link.op == Op::kStore ? area.out : at_area(link.first), at_area(link.second)}};
}

template <size_t kLanes, int kDown, int kAcross>
HWY_NOINLINE void interpret(const Chain& chain, const Area& area, PrefetchPipeline& pipeline) {
  using Group = Accumulator<kLanes, kDown, kAcross>;
  constexpr int kNumCodes = Link::code_of(Op::kStore, Form::kSaved) + 1;
  alignas(kLineBytes) std::array<std::array<std::byte, sizeof(Group)>, kSavedSlots>
      saved;  // NOLINT(*-member-init)
  SmallBuffer<BoundLink, 128> buffer(chain.links.size());
  BoundLink* const links = buffer.data();
  for (size_t i = 0; i < chain.links.size(); ++i) {
    const Link& link = chain.links[i];
    links[i] = bind(link, chain, area);
    links[i].handler = reinterpret_cast<void (*)()>(
        Threaded<Group>::find(link, std::make_integer_sequence<int, kNumCodes>()));
    if (link.form == Form::kSaved) links[i].arrays[0].data = saved[link.first].data();
  }
  const int64_t rows = area.groups_down * kDown;
  const int64_t columns = area.groups_across * kAcross * Group::kWidth;
  for (int64_t row = 0; row < rows; row += kDown) {
    for (int64_t column = 0; column < columns; column += kAcross * Group::kWidth) {
      Threaded<Group>::start(links, row, column);
      pipeline.advance(Group::kPairs * Group::kWidth);
    }
  }
}

/// a*b ± c*d, the core of every rotation, blend and complex product, has so few vector instructions
/// that choosing its ops would double its time.
template <size_t kLanes, Form kForm, Op kSecond>
HWY_NOINLINE void add_products(const Chain& chain, const Area& area, PrefetchPipeline& pipeline) {
  using Group = Accumulator<kLanes, 1, 1>;
  constexpr int64_t kElementsPerAdvance = 256;
  const std::array links = {bind(chain.links[0], chain, area), bind(chain.links[1], chain, area),
                            bind(chain.links[2], chain, area)};
  const int64_t rows = area.groups_down;
  const int64_t columns = area.groups_across * Group::kWidth;
  const int64_t band = std::max<int64_t>(kElementsPerAdvance / columns, 1);
  for (int64_t top = 0; top < rows; top += band) {
    for (int64_t left = 0; left < columns; left += kElementsPerAdvance) {
      const int64_t bottom = std::min(top + band, rows);
      const int64_t right = std::min(left + kElementsPerAdvance, columns);
      pipeline.advance((bottom - top) * (right - left));
      for (int64_t row = top; row < bottom; ++row) {
        for (int64_t column = left; column < right; column += Group::kWidth) {
          Group sum;
          sum.template follow<Op::kLoadProduct, kForm>(links[0], row, column);
          sum.template follow<kSecond, kForm>(links[1], row, column);
          sum.template follow<Op::kStore, kForm>(links[2], row, column);
        }
      }
    }
  }
}

using AreaFn = void (*)(const Chain&, const Area&, PrefetchPipeline&);

template <size_t kLanes, Form kForm>
AreaFn add_products_for(Op second) {
  return second == Op::kAddProduct ? add_products<kLanes, kForm, Op::kAddProduct>
                                   : add_products<kLanes, kForm, Op::kSubProduct>;
}

/// Null for any other chain.
template <size_t kLanes>
AreaFn find_add_products(std::span<const Link> links) {
  if (links.size() != 3 || links[0].op != Op::kLoadProduct || links[1].op < Op::kAddProduct ||
      links[0].form != links[1].form || links[0].form != links[2].form) {
    return nullptr;
  }
  if (links[0].form == Form::kFloat32) return add_products_for<kLanes, Form::kFloat32>(links[1].op);
  if (links[0].form == Form::kFloat16) return add_products_for<kLanes, Form::kFloat16>(links[1].op);
  return links[0].form == Form::kPairedBFloat16
             ? add_products_for<kLanes, Form::kPairedBFloat16>(links[1].op)
             : nullptr;
}

/// `area` counts single pairs.
template <size_t kLanes>
void run_area(const Chain& chain, Area area, PrefetchPipeline& pipeline) {
  constexpr int64_t kWidth = 2 * kLanes;
  if (const AreaFn loop = find_add_products<kLanes>(chain.links))
    return loop(chain, area, pipeline);
  if (const int64_t across = area.groups_across / kGroup; across > 0) {
    interpret<kLanes, 1, kGroup>(chain, {area.row, area.column, area.groups_down, across, area.out},
                                 pipeline);
    area.column += across * kGroup * kWidth;
    area.out.data += across * kGroup * kWidth * chain.result_element_bytes;
    area.groups_across %= kGroup;
  }
  if (area.groups_across == 0) return;
  if (const int64_t down = area.groups_down / kGroup; down > 0) {
    interpret<kLanes, kGroup, 1>(chain, {area.row, area.column, down, area.groups_across, area.out},
                                 pipeline);
    area.row += down * kGroup;
    area.out.data += down * kGroup * area.out.pitch_bytes;
    area.groups_down %= kGroup;
  }
  if (area.groups_down > 0) interpret<kLanes, 1, 1>(chain, area, pipeline);
}

template <size_t kLanes>
void run_rows(const Chain& chain, int64_t rows, int64_t columns, PrefetchPipeline& pipeline) {
  constexpr int64_t kWidth = 2 * kLanes;
  Rows out = chain.arrays[0];
  if (columns % kWidth == 0) {
    return run_area<kLanes>(chain, {0, 0, rows, columns / kWidth, out}, pipeline);
  }
  // A row's last pair overlaps the one before, whose result may overwrite what it has to read. So
  // it is computed first, and stored last.
  constexpr int64_t kBand = 32;
  std::array<std::array<std::byte, 4 * kWidth>, kBand> lasts;  // NOLINT(*-member-init)
  for (int64_t row = 0; row < rows; row += kBand) {
    const int64_t count = std::min(kBand, rows - row);
    run_area<kLanes>(chain, {row, columns - kWidth, count, 1, {lasts[0].data(), 4 * kWidth}},
                     pipeline);
    run_area<kLanes>(chain, {row, 0, count, columns / kWidth, out}, pipeline);
    for (int64_t i = 0; i < count; ++i, out.data += out.pitch_bytes) {
      std::byte* const to = out.data + (columns - kWidth) * chain.result_element_bytes;
      std::memcpy(to, lasts[i].data(), 2 * kWidth);
      if (chain.result_element_bytes == 4)
        std::memcpy(to + 2 * kWidth, &lasts[i][2 * kWidth], 2 * kWidth);
    }
  }
}

void run_chain(const Chain& chain, int64_t rows, int64_t columns, PrefetchPipeline& pipeline) {
  constexpr size_t kLanes = HWY_MAX_BYTES / 4;
  (columns >= 2 * int64_t{kLanes}
       ? run_rows<kLanes>
       : run_rows<kLeastChainColumns / 2>)(chain, rows, columns, pipeline);
}

void add_kernels(Kernels& kernels) { kernels.run_chain = run_chain; }

#else

void add_kernels(Kernels& /*kernels*/) {}

#endif

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_chain_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
