// The steps of reductions. The loops are plain: the compiler vectorizes them for each target.

#include <cstring>
#include <type_traits>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/targets.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/typed_elements.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/reduce.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace restride::cpu::HWY_NAMESPACE {
namespace {

template <ReduceOp kOp, class T>
HWY_INLINE T apply(T a, T b) {
  // Narrow unsigned types would promote to int, whose overflow is undefined.
  using Wide = std::common_type_t<T, unsigned>;
  if constexpr (kOp == ReduceOp::kSum) {
    return static_cast<T>(static_cast<Wide>(a) + static_cast<Wide>(b));
  } else if constexpr (kOp == ReduceOp::kProduct) {
    return static_cast<T>(static_cast<Wide>(a) * static_cast<Wide>(b));
  } else if constexpr (kOp == ReduceOp::kMin) {
    return b < a || b != b ? b : a;  // a NaN on either side wins
  } else if constexpr (kOp == ReduceOp::kMax) {
    return b > a || b != b ? b : a;
  } else if constexpr (kOp == ReduceOp::kBand) {
    return a & b;
  } else if constexpr (kOp == ReduceOp::kBor) {
    return a | b;
  } else {
    return a ^ b;
  }
}

/// How a native type is read: as itself.
template <class T>
struct Native {
  using Bits = T;
  static HWY_INLINE T decode(T value) { return value; }
};

template <ReduceOp kOp, class Codec>
void combine(std::byte* out, const std::byte* a, const std::byte* b, int64_t count) {
  using Bits = Codec::Bits;
  using T = decltype(Codec::decode(Bits()));
  for (int64_t i = 0; i < count; ++i) {
    const T next = Codec::decode(load_unaligned<Bits>(b + i * sizeof(Bits)));
    store_unaligned(out + i * sizeof(T), apply<kOp>(load_unaligned<T>(a + i * sizeof(T)), next));
  }
}

/// Any byte but 0 is true, as in PyTorch.
template <ReduceOp kOp>
void combine_bools(std::byte* out, const std::byte* a, const std::byte* b, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    out[i] =
        std::byte{apply<kOp, uint8_t>(a[i] != std::byte{0} ? 1 : 0, b[i] != std::byte{0} ? 1 : 0)};
  }
}

template <class Codec>
CombineFn find_float_combine(ReduceOp op) {
  switch (op) {
    case ReduceOp::kProduct:
      return combine<ReduceOp::kProduct, Codec>;
    case ReduceOp::kMin:
      return combine<ReduceOp::kMin, Codec>;
    case ReduceOp::kMax:
      return combine<ReduceOp::kMax, Codec>;
    default:
      return combine<ReduceOp::kSum, Codec>;
  }
}

template <class T>
CombineFn find_integer_combine(ReduceOp op) {
  using Unsigned = Native<std::make_unsigned_t<T>>;  // only comparisons see the sign
  switch (op) {
    case ReduceOp::kProduct:
      return combine<ReduceOp::kProduct, Unsigned>;
    case ReduceOp::kMin:
      return combine<ReduceOp::kMin, Native<T>>;
    case ReduceOp::kMax:
      return combine<ReduceOp::kMax, Native<T>>;
    case ReduceOp::kBand:
      return combine<ReduceOp::kBand, Unsigned>;
    case ReduceOp::kBor:
      return combine<ReduceOp::kBor, Unsigned>;
    case ReduceOp::kBxor:
      return combine<ReduceOp::kBxor, Unsigned>;
    default:
      return combine<ReduceOp::kSum, Unsigned>;
  }
}

CombineFn find_combine(DType dtype, ReduceOp op) {
  if (dtype == DType::kBool) {
    if (op == ReduceOp::kBxor) return combine_bools<ReduceOp::kBxor>;
    const bool any = op == ReduceOp::kSum || op == ReduceOp::kMax || op == ReduceOp::kBor;
    return any ? combine_bools<ReduceOp::kBor> : combine_bools<ReduceOp::kBand>;
  }
  if (dtype == DType::kBFloat16) return find_float_combine<BFloat16>(op);
  if (is_minifloat(dtype)) return nullptr;
  return visit_native(dtype, [&]<class T>(T) -> CombineFn {
    if constexpr (std::is_integral_v<T>) {
      return find_integer_combine<T>(op);
    } else {
      return find_float_combine<Native<T>>(op);
    }
  });
}

template <class Codec, int64_t kCount>
HWY_INLINE void sum_block(std::byte* out, std::span<const std::byte* const> in, int64_t offset) {
  using Bits = Codec::Bits;
  // The processor's own prefetcher stops at each page, and a line from another core is slow to
  // come.
  constexpr int64_t kAheadBytes = 1024;
  std::array<float, kCount> total;  // NOLINT(*-member-init)
  const auto read = [&](const std::byte* source, const auto& combine) {
    for (size_t at = 0; kCount > 1 && at < kCount * sizeof(Bits); at += kLineBytes) {
      __builtin_prefetch(source + offset + at + kAheadBytes, 0, 2);
    }
    for (int64_t i = 0; i < kCount; ++i) {
      combine(total[i], Codec::decode(load_unaligned<Bits>(source + offset + i * sizeof(Bits))));
    }
  };
  read(in[0], [](float& sum, float value) { sum = value; });
  for (const std::byte* source : in.subspan(1))
    read(source, [](float& sum, float value) { sum += value; });
  std::memcpy(out, total.data(), sizeof(total));
}

template <class Codec>
void sum(std::byte* out, std::span<const std::byte* const> in, int64_t offset, int64_t count) {
  constexpr int64_t kBlock = 32;
  constexpr int64_t kSize = sizeof(typename Codec::Bits);
  int64_t i = 0;
  for (; i + kBlock <= count; i += kBlock)
    sum_block<Codec, kBlock>(out + i * 4, in, offset + i * kSize);
  for (; i < count; ++i) sum_block<Codec, 1>(out + i * 4, in, offset + i * kSize);
}

SumFn find_sum(DType dtype) {
  if (dtype == DType::kBFloat16) return sum<BFloat16>;
  return dtype == DType::kFloat32 ? sum<Native<float>> : nullptr;
}

template <class T>
void divide(std::byte* out, const std::byte* in, int64_t divisor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    store_unaligned(out + i * sizeof(T),
                    load_unaligned<T>(in + i * sizeof(T)) / static_cast<T>(divisor));
  }
}

DivideFn find_divide(DType dtype) {
  return dtype == DType::kFloat64 ? divide<double> : divide<float>;
}

template <class T>
void multiply(std::byte* out, const std::byte* in, double factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    store_unaligned(out + i * sizeof(T),
                    load_unaligned<T>(in + i * sizeof(T)) * static_cast<T>(factor));
  }
}

MultiplyFn find_multiply(DType dtype) {
  return dtype == DType::kFloat64 ? multiply<double> : multiply<float>;
}

void add_kernels(Kernels& kernels) {
  kernels.find_multiply = find_multiply;
  kernels.find_combine = find_combine;
  kernels.find_sum = find_sum;
  kernels.find_divide = find_divide;
}

}  // namespace
}  // namespace restride::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace restride::cpu {

HWY_EXPORT(add_kernels);

void add_reduce_kernels(int64_t target, Kernels& kernels) {
  for_target(target, HWY_DISPATCH_TABLE(add_kernels))(kernels);
}

}  // namespace restride::cpu
#endif
