#pragma once

// Rows as codes with a scale and a bias, to the bit as FBGEMM's CPU kernels make them.

#include "tasks/rows.h"
#include "tasks/team.h"

namespace restride::tasks {

struct QuantizedFormat {
  int32_t bits = 8;
  /// The scale and the bias are float32, and else float16.
  bool has_wide_header = false;
  bool has_header_first = false;

  int64_t header_bytes() const { return has_wide_header ? 8 : 4; }
  int64_t row_bytes(int64_t width) const { return width * bits / 8 + header_bytes(); }
  int64_t header_at(int64_t width) const { return has_header_first ? 0 : width * bits / 8; }
  int64_t codes_at() const { return has_header_first ? header_bytes() : 0; }
  float top_code() const { return static_cast<float>((1 << bits) - 1); }
};

/// A value is code × scale + bias. A code is (value - bias) × inverse, rounded.
struct Scaling {
  float scale = 1;
  float bias = 0;
  float inverse = 1;
};

inline constexpr float kLargestFloat = 0x1.FFFFFEp127F;

/// Also writes the header. `Half` is a codec.
template <class Half>
Scaling choose_scaling(const QuantizedFormat& format, float least, float most, uint8_t* header) {
  if (format.has_wide_header) {
    const float range = most == least ? 0 : most - least;
    const Scaling scaling{range / 255, least, 255 / (range + 1e-8F)};
    store_bytes<4>(header, std::bit_cast<uint32_t>(scaling.scale));
    store_bytes<4>(header + 4, std::bit_cast<uint32_t>(scaling.bias));
    return scaling;
  }
  constexpr uint16_t kOne = 0x3C00;
  const uint16_t bias = Half::encode(least);
  uint16_t scale = Half::encode((most - Half::decode(bias)) / format.top_code());
  if ((scale & 0x7FFF) == 0) scale = kOne;
  store_bytes<4>(header, uint32_t{bias} << 16 | scale);
  return {Half::decode(scale), Half::decode(bias), 1 / Half::decode(scale)};
}

template <class Half>
Scaling read_scaling(const QuantizedFormat& format, const uint8_t* header) {
  if (format.has_wide_header) {
    return {std::bit_cast<float>(load_bytes<4>(header)),
            std::bit_cast<float>(load_bytes<4>(header + 4))};
  }
  return {Half::decode(static_cast<uint16_t>(load_bytes<2>(header))),
          Half::decode(static_cast<uint16_t>(load_bytes<2>(header + 2)))};
}

/// Adding this rounds a small number to an integer, which the sum's low bits then hold.
inline constexpr float kRounder = 0x1p23F;

/// An item is a stretch of rows. NaNs count for nothing in a row's range, and get the code 0.
struct Quantize {
  static constexpr const char* kName = "Quantize";
  Floats in;
  int64_t width = 0;
  QuantizedFormat format;
  uint8_t* out = nullptr;
  Grid grid;
  /// If there are any, they cut each row into parts that are quantized one after another.
  Boundaries parts{};

  template <class Team>
  void run(const Team& team, int64_t item) const {
    const int64_t num_parts = larger<int64_t>(parts.count - 1, 1);
    const int64_t pitch = width * format.bits / 8 + num_parts * format.header_bytes();
    for (int64_t row = grid[item].begin; row < grid[item].end; ++row) {
      for (int64_t part = 0; part < num_parts; ++part) {
        const int64_t begin = parts.count == 0 ? 0 : clamped(parts[part], 0, width);
        const int64_t end = parts.count == 0 ? width : clamped(parts[part + 1], begin, width);
        run_row(team, row * width + begin, end - begin,
                out + row * pitch + begin * format.bits / 8 + part * format.header_bytes());
      }
    }
  }

  /// Of a row whose least value is zero, the zero that FBGEMM's eight lanes end up with, since its
  /// sign is stored: the last one of the first lane that has any, and else the first of the tail.
  template <class Team>
  float least_zero(const Team& team, int64_t first, int64_t count) const {
    const int64_t body = first + count / 8 * 8;
    for (int64_t lane = 0; lane < 8; ++lane) {
      for (int64_t i = body - 8 + lane; i >= first; i -= 8) {
        if (in.get(team, i) == 0) return in.get(team, i);
      }
    }
    for (int64_t i = body; i < first + count; ++i) {
      if (in.get(team, i) == 0) return in.get(team, i);
    }
    return 0;
  }

  template <class Team>
  void run_row(const Team& team, int64_t first, int64_t count, uint8_t* row) const {
    const auto get = [&](int64_t i) { return in.get(team, first + i); };
    float least = count == 0 ? 0 : kLargestFloat;
    float most = -least;
    for (int64_t i = team.lane; i < count; i += Team::kSize) {
      least = smaller(least, get(i));
      most = larger(most, get(i));
    }
    least = team.least(least);
    most = team.most(most);
    Scaling scaling;
    if (team.is_first()) {
      scaling = choose_scaling<typename Team::Half>(
          format, least == 0 ? least_zero(team, first, count) : least, most,
          row + format.header_at(count));
    }
    const float bias = team.from_lane(scaling.bias, 0);
    const float inverse = team.from_lane(scaling.inverse, 0);
    const int per_byte = 8 / format.bits;
    for (int64_t byte = team.lane; byte < count / per_byte; byte += Team::kSize) {
      uint32_t codes = 0;
      for (int i = 0; i < per_byte; ++i) {
        const float exact = (get(byte * per_byte + i) - bias) * inverse;
        const float rounded = smaller(larger(0.0F, exact), format.top_code()) + kRounder;
        codes |= std::bit_cast<uint32_t>(rounded) << (i * format.bits);
      }
      row[format.codes_at() + byte] = static_cast<uint8_t>(codes);
    }
  }
};

struct Dequantize {
  static constexpr const char* kName = "Dequantize";
  const uint8_t* in = nullptr;
  int64_t width = 0;
  QuantizedFormat format;
  Floats out;
  Grid grid;

  template <class Team>
  void run(const Team& team, int64_t item) const {
    for (int64_t number = grid[item].begin; number < grid[item].end; ++number) {
      const uint8_t* const row = in + number * format.row_bytes(width);
      const Scaling scaling =
          read_scaling<typename Team::Half>(format, row + format.header_at(width));
      RESTRIDE_UNROLL_BY_4
      for (int64_t i = team.lane; i < width; i += Team::kSize) {
        const auto code = static_cast<float>(code_at(row + format.codes_at(), i, format.bits));
        out.set(team, number * width + i, std::fma(code, scaling.scale, scaling.bias));
      }
    }
  }
};

}  // namespace restride::tasks
