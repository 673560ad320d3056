#pragma once

// Arithmetic on unpacked elements: the words that generated bodies are made of. Where operands
// differ in length, the shorter repeats.

#include <array>
#include <bit>
#include <type_traits>

#include "backends/gpu/kernels/vectors.h"
#include "core/number_cast.h"
#include "core/scalar_ops.h"

namespace restride::gpu {

using scalar::Complex;

/// Any byte but 0 is true.
struct Bool {
  uint8_t bits;
};

template <class Format>
struct Mini {
  using Codec = NativeCodec<Format>;

  Format::Bits bits;
};

template <class T>
concept IsMini = requires { typename T::Codec; };
template <class T>
concept IsComplex = requires(T value) { value.imag; };

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(static_cast<uint8_t>(value.bits != 0));
  } else if constexpr (IsMini<From>) {
    return convert<To>(From::Codec::decode(value.bits));
  } else if constexpr (IsComplex<To> && IsComplex<From>) {
    return {convert<decltype(To::real)>(value.real), convert<decltype(To::real)>(value.imag)};
  } else if constexpr (IsComplex<To>) {
    return {convert<decltype(To::real)>(value), 0};
  } else if constexpr (IsComplex<From> && std::is_same_v<To, Bool>) {
    return {value.real != 0 || value.imag != 0};
  } else if constexpr (IsComplex<From>) {
    return convert<To>(value.real);
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {value != 0};
  } else if constexpr (IsMini<To> && std::is_same_v<From, double>) {
    return {To::Codec::encode(round_to_odd(value))};
  } else if constexpr (IsMini<To>) {
    return {To::Codec::encode(static_cast<float>(value))};
  } else {
    return number_cast<To>(value);
  }
}

template <size_t kCount, class Function>
auto generate(const Function& function) {
  std::array<decltype(function(0)), kCount> result{};
  RESTRIDE_UNROLL
  for (size_t i = 0; i < kCount; ++i) result[i] = function(i);
  return result;
}

template <class T>
T from_packed(const Packed<sizeof(T)>& packed) {
  if constexpr (sizeof(T) == 1) return std::bit_cast<T>(static_cast<uint8_t>(packed.words[0]));
  if constexpr (sizeof(T) == 2) return std::bit_cast<T>(static_cast<uint16_t>(packed.words[0]));
  if constexpr (sizeof(T) >= 4) return std::bit_cast<T>(packed.words);
}

template <class T>
Packed<sizeof(T)> to_packed(T value) {
  if constexpr (sizeof(T) == 1) return {{std::bit_cast<uint8_t>(value)}};
  if constexpr (sizeof(T) == 2) return {{std::bit_cast<uint16_t>(value)}};
  if constexpr (sizeof(T) >= 4) return {std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(value)};
}

template <class T, int kBytes, size_t kCount>
auto unpack(const Batch<kBytes, kCount>& batch) {
  constexpr size_t kLanes = kBytes / sizeof(T);
  return generate<kCount * kLanes>([&](size_t i) {
    return from_packed<T>(batch[i / kLanes].template element<sizeof(T)>(i % kLanes));
  });
}

template <int kLanes, class T, size_t kLength>
auto pack(const std::array<T, kLength>& values) {
  Batch<kLanes * sizeof(T), (kLength + kLanes - 1) / kLanes> batch{};
  RESTRIDE_UNROLL
  for (size_t i = 0; i < sizeof(batch) / sizeof(batch[0]) * kLanes; ++i) {
    batch[i / kLanes].set(i % kLanes, to_packed(values[i % kLength]));
  }
  return batch;
}

template <class T, class Io>
std::array<T, 1> constant(const Io& io, uint32_t index) {
  return {from_packed<T>({*reinterpret_cast<const decltype(Packed<sizeof(T)>::words)*>(
      io.constants() + index * kVectorBytes)})};
}

template <class To, class From, size_t kLength>
auto cast(const std::array<From, kLength>& values) {
  return generate<kLength>([&](size_t i) { return convert<To>(values[i]); });
}

template <class A, size_t kA, class B, size_t kB, class Function>
auto combine(const std::array<A, kA>& a, const std::array<B, kB>& b, const Function& function) {
  return generate<(kA > kB ? kA : kB)>([&](size_t i) { return function(a[i % kA], b[i % kB]); });
}

template <Pointwise kOp, class T, size_t kA, size_t kB>
auto each(const std::array<T, kA>& a, const std::array<T, kB>& b) {
  return combine(a, b, [](T x, T y) {
    if constexpr (kOp >= Pointwise::kEq) return Bool{scalar::apply<kOp>(x, y)};
    if constexpr (kOp < Pointwise::kEq) return scalar::apply<kOp>(x, y);
  });
}

/// A copy of these for each lane would take seconds to compile.
template <Pointwise kOp, class T>
RESTRIDE_OUT_OF_LINE T long_function(T x) {
  return scalar::by_libm<kOp>(x);
}

template <Pointwise kOp, class T, size_t kLength>
auto each(const std::array<T, kLength>& values) {
  return generate<kLength>([&](size_t i) {
    if constexpr (kOp <= Pointwise::kAbs) {
      return scalar::apply<kOp>(values[i], values[i]);
    } else if constexpr (kOp == Pointwise::kSin || kOp == Pointwise::kCos || sizeof(T) == 8) {
      return long_function<kOp>(values[i]);
    } else {
      return scalar::by_libm<kOp>(values[i]);
    }
  });
}

template <size_t kC, class T, size_t kA, size_t kB>
auto where(const std::array<Bool, kC>& condition, const std::array<T, kA>& a,
           const std::array<T, kB>& b) {
  constexpr size_t kLonger = kA > kB ? kA : kB;
  return generate<(kC > kLonger ? kC : kLonger)>(
      [&](size_t i) { return condition[i % kC].bits != 0 ? a[i % kA] : b[i % kB]; });
}

/// Multiplies or divides by a real number: a complex one's parts each by themselves.
template <Pointwise kOp, class T, size_t kLength, class Real>
auto scale(const std::array<T, kLength>& values, const std::array<Real, 1>& by) {
  return combine(values, by, [](T x, Real y) {
    if constexpr (IsComplex<T>) {
      return T{scalar::apply<kOp>(x.real, y), scalar::apply<kOp>(x.imag, y)};
    } else {
      return scalar::apply<kOp>(x, y);
    }
  });
}

template <char kOp, class T, size_t kLength>
auto bitwise(const std::array<T, kLength>& a, const std::array<T, kLength>& b) {
  return combine(a, b, [](T x, T y) {
    return static_cast<T>(kOp == '&' ? x & y : (kOp == '|' ? x | y : x ^ y));
  });
}

}  // namespace restride::gpu
