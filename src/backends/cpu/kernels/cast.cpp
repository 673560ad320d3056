// Casts. The loops are plain: the compiler vectorizes them for each target.

#include <type_traits>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/typed_elements.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/cast.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

/// `kInParts` and `kOutParts` are 2 for a complex side: its imaginary part is dropped, or zero.
template <class From, class To, To (*kConvert)(From), int kInParts = 1, int kOutParts = 1>
void map(std::byte* out, const std::byte* in, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const auto value = load_unaligned<From>(in + i * kInParts * sizeof(From));
    store_unaligned(out + i * kOutParts * sizeof(To), kConvert(value));
    if constexpr (kOutParts == 2) store_unaligned(out + (2 * i + 1) * sizeof(To), To());
  }
}

template <class From, class To>
void cast_complex(std::byte* out, const std::byte* in, int64_t count) {
  map<From, To, number_cast<To, From>>(out, in, 2 * count);
}

template <class T, int kParts>
void cast_to_bool(std::byte* out, const std::byte* in, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const bool real = load_unaligned<T>(in + i * kParts * sizeof(T)) != 0;
    const bool last = load_unaligned<T>(in + (i * kParts + kParts - 1) * sizeof(T)) != 0;
    out[i] = static_cast<std::byte>(static_cast<int>(real) | static_cast<int>(last));
  }
}

// Elsewhere Highway's float16 conversions do not round to nearest even or keep infinities.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

namespace hn = hwy::HWY_NAMESPACE;

template <class From, class To, CastFn kTail>
void cast_float16(std::byte* out, const std::byte* in, int64_t count) {
  const hn::Rebind<From, hn::ScalableTag<float>> d_from;
  const hn::Rebind<To, hn::ScalableTag<float>> d_to;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d_to));
  for (; count >= lanes; count -= lanes, in += lanes * sizeof(From), out += lanes * sizeof(To)) {
    const hn::Repartition<uint8_t, decltype(d_from)> in_bytes;
    const hn::Repartition<uint8_t, decltype(d_to)> out_bytes;
    const auto v = hn::BitCast(d_from, hn::LoadU(in_bytes, reinterpret_cast<const uint8_t*>(in)));
    if constexpr (std::is_same_v<To, float>) {
      hn::StoreU(hn::BitCast(out_bytes, hn::PromoteTo(d_to, v)), out_bytes,
                 reinterpret_cast<uint8_t*>(out));
    } else {
      hn::StoreU(hn::BitCast(out_bytes, hn::DemoteTo(d_to, v)), out_bytes,
                 reinterpret_cast<uint8_t*>(out));
    }
  }
  kTail(out, in, count);
}

#else

template <class From, class To, CastFn kTail>
void cast_float16(std::byte* out, const std::byte* in, int64_t count) {
  kTail(out, in, count);
}

#endif

CastFn find_minifloat_cast(DType minifloat, bool widens) {
  return visit_minifloat(minifloat, [&]<class Codec>(Codec) -> CastFn {
    constexpr CastFn kWiden = map<typename Codec::Bits, float, Codec::decode>;
    constexpr CastFn kNarrow = map<float, typename Codec::Bits, Codec::encode>;
    if constexpr (std::is_same_v<Codec, Float16>) {
      return widens ? cast_float16<hwy::float16_t, float, kWiden>
                    : cast_float16<float, hwy::float16_t, kNarrow>;
    } else {
      return widens ? kWiden : kNarrow;
    }
  });
}

template <class Part, class OtherPart>
CastFn find_complex_cast(DType from, DType to) {
  if (to == DType::kBool) return cast_to_bool<Part, 2>;
  if (from == real_dtype(to)) return map<Part, Part, number_cast<Part, Part>, 1, 2>;
  if (to == real_dtype(from)) return map<Part, Part, number_cast<Part, Part>, 2, 1>;
  return is_complex(from) && is_complex(to) ? cast_complex<Part, OtherPart> : nullptr;
}

CastFn find_native_cast(DType from, DType to) {
  return visit_native(from, [&]<class From>(From) -> CastFn {
    if (to == DType::kBool) return cast_to_bool<From, 1>;
    return visit_native(to, []<class To>(To) -> CastFn {
      if constexpr (std::is_integral_v<From> && std::is_integral_v<To>) {
        using Bits = std::make_unsigned_t<To>;  // both signs wrap to the same bits
        return map<From, Bits, number_cast<Bits, From>>;
      } else {
        return map<From, To, number_cast<To, From>>;
      }
    });
  });
}

CastFn find_cast(DType from, DType to) {
  if (from == DType::kBool) return to == DType::kUInt8 ? cast_to_bool<uint8_t, 1> : nullptr;
  if (is_minifloat(from)) return to == DType::kFloat32 ? find_minifloat_cast(from, true) : nullptr;
  if (is_minifloat(to)) return from == DType::kFloat32 ? find_minifloat_cast(to, false) : nullptr;
  if (!is_complex(from) && !is_complex(to)) return find_native_cast(from, to);
  return real_dtype(from) == DType::kFloat32 ? find_complex_cast<float, double>(from, to)
                                             : find_complex_cast<double, float>(from, to);
}

void add_kernels(Kernels& kernels) {
  kernels.find_cast = find_cast;
  kernels.round_to_odd = map<double, float, round_to_odd>;
}

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_cast_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
