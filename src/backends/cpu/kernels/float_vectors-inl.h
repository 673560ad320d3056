// What the kernels of tasks share: vectors of float32 from and to rows, at any alignment.

#if defined(RESTRIDE_FLOAT_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RESTRIDE_FLOAT_VECTORS_INL_H
#undef RESTRIDE_FLOAT_VECTORS_INL_H
#else
#define RESTRIDE_FLOAT_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <cstring>

#include "core/numbers/number_cast.h"
#include "tasks/rows.h"

// Elsewhere Highway's float16 conversions do not round to nearest even or keep infinities, or its
// multiply-add rounds twice.
#undef RESTRIDE_HAS_FLOAT_VECTORS
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
#define RESTRIDE_HAS_FLOAT_VECTORS 1

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using tasks::RowType;

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::ScalableTag<uint32_t>;
using IntTag = hn::ScalableTag<int32_t>;
using HalfTag = hn::Rebind<hwy::float16_t, FloatTag>;
using FloatVector = hn::Vec<FloatTag>;
using WordVector = hn::Vec<WordTag>;
inline constexpr int kLanes = HWY_MAX_BYTES / 4;

template <class Tag>
HWY_INLINE hn::Vec<Tag> load_any(Tag tag, const uint8_t* from) {
  return hn::BitCast(tag, hn::LoadU(hn::Repartition<uint8_t, Tag>(), from));
}

template <class Vector>
HWY_INLINE void store_any(Vector vector, uint8_t* to) {
  const hn::Repartition<uint8_t, hn::DFromV<Vector>> bytes;
  hn::StoreU(hn::BitCast(bytes, vector), bytes, to);
}

template <class T>
HWY_INLINE T read_as(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <RowType kType>
HWY_INLINE FloatVector load_floats(const uint8_t* from) {
  if constexpr (kType == RowType::kFloat32) {
    return load_any(FloatTag(), from);
  } else if constexpr (kType == RowType::kFloat16) {
    return hn::PromoteTo(FloatTag(), load_any(HalfTag(), from));
  } else {
    const auto bits = hn::PromoteTo(WordTag(), load_any(hn::Rebind<uint16_t, FloatTag>(), from));
    return hn::BitCast(FloatTag(), hn::ShiftLeft<16>(bits));
  }
}

HWY_INLINE void store_floats(FloatVector vector, RowType type, uint8_t* to) {
  if (type == RowType::kFloat32) return store_any(vector, to);
  if (type == RowType::kFloat16) return store_any(hn::DemoteTo(HalfTag(), vector), to);
  const WordTag tag;
  const WordVector bits = hn::BitCast(tag, vector);
  const WordVector rounded =
      bits + hn::Set(tag, 0x7FFF) + (hn::ShiftRight<16>(bits) & hn::Set(tag, 1));
  const WordVector result = hn::IfThenElse(hn::RebindMask(tag, vector == vector), rounded,
                                           bits | hn::Set(tag, kFloatQuietNanBits));
  store_any(hn::DemoteTo(hn::Rebind<uint16_t, FloatTag>(),
                         hn::BitCast(IntTag(), hn::ShiftRight<16>(result))),
            to);
}

/// The processor's own conversions. Code for all targets calls them, so they cannot insist on being
/// inlined; kernels flatten their calls instead.
struct NativeHalf {
  static uint16_t encode(float value) {
    const hn::CappedTag<float, 1> one;
    return hn::GetLane(
        hn::BitCast(hn::CappedTag<uint16_t, 1>(),
                    hn::DemoteTo(hn::CappedTag<hwy::float16_t, 1>(), hn::Set(one, value))));
  }
  static float decode(uint16_t bits) {
    const auto half = hn::BitCast(hn::CappedTag<hwy::float16_t, 1>(),
                                  hn::Set(hn::CappedTag<uint16_t, 1>(), bits));
    return hn::GetLane(hn::PromoteTo(hn::CappedTag<float, 1>(), half));
  }
};

/// Reads a vector's worth of quantized codes, as floats. Codes below a byte are picked out of a
/// broadcast word, which takes no shuffle; but 16 of 4 bits need two words, whose codes then
/// alternate until `in_order` sorts them.
template <int kBits>
class CodeReader {
 public:
  CodeReader() {
    const WordVector lane = hn::Iota(WordTag(), 0);
    shifts_ = (kAlternates ? hn::ShiftRight<1>(lane) : lane) * hn::Set(WordTag(), kBits);
    values_ = hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), lane & hn::Set(WordTag(), kMask)));
  }

  HWY_INLINE FloatVector read(const uint8_t* from) const {
    if constexpr (kBits == 8) {
      const auto codes = hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), from);
      return hn::ConvertTo(FloatTag(), hn::PromoteTo(IntTag(), codes));
    } else {
      const WordVector codes = broadcast(from) >> shifts_;
      if constexpr (kMask < kLanes) {
        return permuted(values_, codes);
      } else {
        return hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), codes & hn::Set(WordTag(), kMask)));
      }
    }
  }

  HWY_INLINE static FloatVector in_order(FloatVector vector) {
    if constexpr (!kAlternates) return vector;
    const WordVector lane = hn::Iota(WordTag(), 0);
    return permuted(vector, hn::ShiftLeft<1>(lane) | hn::ShiftRight<3>(lane));
  }

 private:
  static constexpr uint32_t kMask = (1U << kBits) - 1;
  static constexpr bool kAlternates = kBits == 4 && kLanes == 16;

  HWY_INLINE static WordVector broadcast(const uint8_t* from) {
    if constexpr (kAlternates) {
      return hn::BitCast(WordTag(), hn::Set(hn::ScalableTag<uint64_t>(), read_as<uint64_t>(from)));
    } else if constexpr (kBits * kLanes == 32) {
      return hn::Set(WordTag(), read_as<uint32_t>(from));
    } else {
      return hn::BitCast(WordTag(), hn::Set(hn::ScalableTag<uint16_t>(), read_as<uint16_t>(from)));
    }
  }

  /// x86 ignores the high bits of the indices, which Highway's own constructor would refuse.
  HWY_INLINE static FloatVector permuted(FloatVector table, WordVector indices) {
    using Indices = decltype(hn::IndicesFromVec(FloatTag(), indices));
    return hn::TableLookupLanes(table, Indices{indices.raw});
  }

  WordVector shifts_;
  FloatVector values_;
};

}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
#endif
