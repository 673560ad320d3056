#pragma once

// Arithmetic on single elements: the words that generated bodies are made of.

#include <array>
#include <bit>
#include <type_traits>

#include "backends/gpu/kernels/codecs.h"
#include "backends/gpu/kernels/vectors.h"
#include "core/numbers/scalar_ops.h"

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

/// Lanes count on through a batch's vectors, and then from its start again.
template <class T, int kBytes, size_t kCount>
T lane(const Batch<kBytes, kCount>& batch, int index) {
  constexpr int kLanes = kBytes / sizeof(T);
  return from_packed<T>(batch[index / kLanes % kCount].template element<sizeof(T)>(index % kLanes));
}

/// Its bits are still 0.
template <class T, int kBytes, size_t kCount>
void set_lane(Batch<kBytes, kCount>& batch, int index, T value) {
  constexpr int kLanes = kBytes / sizeof(T);
  batch[index / kLanes].set(index % kLanes, to_packed(value));
}

/// Rounds two lanes with one instruction. Lanes come in order, and an even one waits in its word.
template <class T, int kBytes, size_t kCount>
void set_paired_lane(Batch<kBytes, kCount>& batch, int index, float value) {
  uint32_t& word = batch[index * 2 / kBytes].words[index * 2 % kBytes / 4];
  word = index % 2 == 0 ? std::bit_cast<uint32_t>(value)
                        : encode_pair<typename T::Codec>(std::bit_cast<float>(word), value);
}

template <class T>
T constant(const uint8_t* constants, uint32_t index) {
  using Words = decltype(Packed<sizeof(T)>::words);
  return from_packed<T>({*reinterpret_cast<const Words*>(constants + index * kVectorBytes)});
}

/// A copy of these for each lane would take seconds to compile.
template <Pointwise kOp, class T>
RESTRIDE_OUT_OF_LINE T long_function(T x) {
  return scalar::by_libm<kOp>(x);
}

template <Pointwise kOp, class T>
RESTRIDE_OUT_OF_LINE T long_function(T a, T b) {
  return scalar::apply<kOp>(a, b);
}

template <Pointwise kOp, class T>
auto compute(T a, T b) {
  if constexpr (traits_of(kOp).compares) {
    return Bool{scalar::apply<kOp>(a, b)};
  } else if constexpr (traits_of(kOp).is_long) {
    return long_function<kOp>(a, b);
  } else {
    return scalar::apply<kOp>(a, b);
  }
}

template <Pointwise kOp, class T>
auto compute(T x) {
  if constexpr (!traits_of(kOp).is_transcendental) {
    return scalar::apply<kOp>(x, x);
  } else if constexpr (traits_of(kOp).is_long || sizeof(T) == 8) {
    return long_function<kOp>(x);
  } else {
    return native_function<kOp>(x);
  }
}

template <class T>
T where(Bool condition, T a, T b) {
  return condition.bits != 0 ? a : b;
}

/// Multiplies or divides by a real number: a complex one's parts each by themselves.
template <Pointwise kOp, class T, class Real>
T scale(T x, Real by) {
  if constexpr (IsComplex<T>) {
    return {scalar::apply<kOp>(x.real, by), scalar::apply<kOp>(x.imag, by)};
  } else {
    return scalar::apply<kOp>(x, by);
  }
}

}  // namespace restride::gpu
