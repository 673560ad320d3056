#pragma once

// How the rows of tables store their values.

#include <bit>
#include <cmath>

#include "tasks/values.h"

namespace restride::tasks {

/// With FBGEMM's codes.
enum class RowType : uint8_t { kFloat32, kFloat16, kInt8, kInt4, kInt2, kBFloat16, kFloat8 };
inline constexpr int kNumRowTypes = 7;

constexpr int bits_of(RowType type) {
  switch (type) {
    case RowType::kFloat32:
      return 32;
    case RowType::kFloat16:
    case RowType::kBFloat16:
      return 16;
    case RowType::kInt4:
      return 4;
    case RowType::kInt2:
      return 2;
    default:
      return 8;
  }
}

constexpr bool is_quantized(RowType type) {
  return type == RowType::kInt8 || type == RowType::kInt4 || type == RowType::kInt2;
}

/// In front of a table's quantized row are a float16 scale and bias.
constexpr int header_bytes(RowType type) { return is_quantized(type) ? 4 : 0; }

constexpr int64_t row_bytes(RowType type, int64_t width) {
  return header_bytes(type) + (width * bits_of(type) + 7) / 8;
}

/// Calls `visit.template operator()<type>()`.
template <class Visit>
void visit_row_type(RowType type, const Visit& visit) {
  switch (type) {
    case RowType::kFloat32:
      return visit.template operator()<RowType::kFloat32>();
    case RowType::kFloat16:
      return visit.template operator()<RowType::kFloat16>();
    case RowType::kInt8:
      return visit.template operator()<RowType::kInt8>();
    case RowType::kInt4:
      return visit.template operator()<RowType::kInt4>();
    case RowType::kInt2:
      return visit.template operator()<RowType::kInt2>();
    case RowType::kBFloat16:
      return visit.template operator()<RowType::kBFloat16>();
    case RowType::kFloat8:
      return visit.template operator()<RowType::kFloat8>();
  }
}

/// A sign, an exponent and a mantissa, with subnormals but no infinity or NaN.
struct Float8Format {
  int32_t exponent_bits = 4;
  int32_t exponent_bias = 7;

  bool is_valid() const {
    return 1 <= exponent_bits && exponent_bits <= 7 && 1 <= exponent_bias && exponent_bias <= 120;
  }
  /// A magnitude's bits, this far up, are those of the float that is `factor` times too small.
  int shift() const { return 16 + exponent_bits; }
  float factor() const { return std::bit_cast<float>((254U - exponent_bias) << 23); }

  float decode(uint32_t code) const {
    return std::bit_cast<float>((code & 0x80) << 24 | (code & 0x7F) << shift()) * factor();
  }
};

/// From the low bits of `word`, for a type that is not quantized.
template <class Team>
float decode_float(RowType type, uint32_t word, Float8Format float8) {
  if (type == RowType::kFloat16) return Team::Half::decode(static_cast<uint16_t>(word));
  if (type == RowType::kBFloat16) return Team::BFloat::decode(static_cast<uint16_t>(word));
  return type == RowType::kFloat8 ? float8.decode(word) : std::bit_cast<float>(word);
}

/// Code number `column` of a quantized row's codes. Low bits come first.
inline uint32_t code_at(const uint8_t* codes, int64_t column, int bits) {
  return codes[column * bits / 8] >> (column * bits % 8) & ((1U << bits) - 1);
}

/// An aligned array of float32, float16 or bfloat16.
struct Floats {
  uint8_t* data = nullptr;
  RowType type = RowType::kFloat32;

  uint8_t* address(int64_t i) const { return data + i * (type == RowType::kFloat32 ? 4 : 2); }

  template <class Team>
  float get(const Team& /*team*/, int64_t i) const {
    if (type == RowType::kFloat32) return reinterpret_cast<const float*>(data)[i];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(data)[i];
    return type == RowType::kFloat16 ? Team::Half::decode(bits) : Team::BFloat::decode(bits);
  }

  /// For the 16-bit types.
  template <class Team>
  uint16_t narrow(const Team& /*team*/, float value) const {
    return type == RowType::kFloat16 ? Team::Half::encode(value) : Team::BFloat::encode(value);
  }

  template <class Team>
  void set(const Team& team, int64_t i, float value) const {
    if (type == RowType::kFloat32) {
      reinterpret_cast<float*>(data)[i] = value;
    } else {
      reinterpret_cast<uint16_t*>(data)[i] = narrow(team, value);
    }
  }
};

}  // namespace restride::tasks
