#pragma once

// One thread's part of a lookup: eight columns of one bag. Each column is summed in float32 in the
// order of the ids, as sum = fma(weight × scale, code, sum + weight × bias), on every backend.

#include "tasks/tables.h"

namespace restride::tasks {

inline constexpr int kPartColumns = 8;

using PartSums = std::array<float, kPartColumns>;

struct BagIds {
  Ints ids{};
  const float* weights = nullptr;
  Float8Format float8{};

  float weight(int64_t i) const { return weights == nullptr ? 1.0F : weights[i]; }
};

/// The bytes of a part, as they were loaded.
template <RowType kType>
struct LoadedPart {
  static constexpr int kBytes = bits_of(kType) * kPartColumns / 8;
  /// The header puts quantized codes out of step with any wider load.
  static constexpr int kLoadBytes = smaller(kBytes, is_quantized(kType) ? 4 : 16);

  std::array<uint32_t, (kBytes + 3) / 4> words;
  uint32_t header;

  /// Whether `load` may be used on these columns of every row.
  static bool can_load(const Feature& feature, int column) {
    const uint64_t bits = reinterpret_cast<uint64_t>(feature.rows) | feature.pitch;
    return bits % larger(kLoadBytes, header_bytes(kType)) == 0 &&
           row_bytes(kType, column) + kLoadBytes <= feature.pitch;
  }

  /// Of two loads, the second is at `at + step`: in a short part, the first once more.
  void load(const uint8_t* row, int at, int step) {
    if constexpr (is_quantized(kType)) header = *reinterpret_cast<const uint32_t*>(row);
    if constexpr (kLoadBytes == 2) {
      words[0] = *reinterpret_cast<const uint16_t*>(row + at);
    } else {
      RESTRIDE_UNROLL
      for (int i = 0; i < kBytes / kLoadBytes; ++i) {
        const auto loaded = *reinterpret_cast<const Words<kLoadBytes>*>(row + at + i * step);
        RESTRIDE_UNROLL
        for (int w = 0; w < kLoadBytes / 4; ++w) words[i * kLoadBytes / 4 + w] = loaded.words[w];
      }
    }
  }

  /// Byte by byte, and only the first `count`.
  void load_slowly(const uint8_t* row, int at, int count) {
    if constexpr (is_quantized(kType)) header = load_bytes<4>(row);
    words = {};
    RESTRIDE_UNROLL
    for (int i = 0; i < kBytes; ++i) {
      if (i < count) words[i / 4] |= uint32_t{row[at + i]} << (i % 4 * 8);
    }
  }

  /// For quantized types, the code.
  template <class Team>
  float value(int column, Float8Format float8) const {
    constexpr int kBits = bits_of(kType);
    const uint32_t word = words[column * kBits / 32];
    const int at = column * kBits % 32;
    if constexpr (kType == RowType::kFloat32) {
      return std::bit_cast<float>(word);
    } else if constexpr (kType == RowType::kFloat16) {
      return Team::Half::decode(static_cast<uint16_t>(word >> at));
    } else if constexpr (kType == RowType::kBFloat16) {
      return Team::BFloat::decode(static_cast<uint16_t>(word >> at));
    } else if constexpr (kType == RowType::kFloat8) {
      return float8.decode(word >> at);
    } else {
      // The code stays in place, in the mantissa of a power of two that makes it count in ones.
      // A conversion would run at an eighth of the speed.
      const uint32_t power = (150U - at % 16) << 23;
      const uint32_t code = word >> (at / 16 * 16) & ((1U << kBits) - 1) << (at % 16);
      return std::bit_cast<float>(power | code) - std::bit_cast<float>(power);
    }
  }

  template <class Team>
  void add_to(PartSums& sums, float weight, Float8Format float8) const {
    float bias = 0;
    if constexpr (is_quantized(kType)) {
      bias = weight * Team::Half::decode(static_cast<uint16_t>(header >> 16));
      weight *= Team::Half::decode(static_cast<uint16_t>(header));
    }
    RESTRIDE_UNROLL
    for (int c = 0; c < kPartColumns; ++c) {
      sums[c] =
          std::fma(weight, value<Team>(c, float8), is_quantized(kType) ? sums[c] + bias : sums[c]);
    }
  }
};

/// Adds the rows of the ids in `range`, and gives the place of a bad id, or -1. It loads
/// `kRows` rows before it uses any.
template <RowType kType, int kRows, class Team>
int64_t pool_part(const Feature& feature, const BagIds& bag, Range range, int column,
                  PartSums& sums) {
  using Part = LoadedPart<kType>;
  const auto at = static_cast<int>(row_bytes(kType, column));
  const auto num_rows = static_cast<uint64_t>(feature.num_rows);
  const auto pitch = static_cast<uint32_t>(feature.pitch);
  int64_t next = range.begin;
  if (Part::can_load(feature, column)) {
    const int step = at + Part::kBytes <= feature.pitch ? Part::kLoadBytes : 0;
    const auto add_rows = [&]<int kCount>() {
      std::array<uint64_t, kCount> rows{};
      bool are_present = true;
      RESTRIDE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        rows[k] = feature.row_of(bag.ids[next + k]);
        are_present = are_present && rows[k] < num_rows;
      }
      if (!are_present) return false;
      std::array<Part, kCount> parts{};
      RESTRIDE_UNROLL
      for (int k = 0; k < kCount; ++k) parts[k].load(feature.rows + rows[k] * pitch, at, step);
      RESTRIDE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        parts[k].template add_to<Team>(sums, bag.weight(next + k), bag.float8);
      }
      next += kCount;
      return true;
    };
    while (next < range.end) {
      if (kRows > 1 && next + kRows <= range.end && add_rows.template operator()<kRows>()) continue;
      if (add_rows.template operator()<1>()) continue;
      if (bag.ids[next] != -1) return next;
      ++next;
    }
  }
  for (; next < range.end; ++next) {
    const uint64_t row = feature.row_of(bag.ids[next]);
    if (bag.ids[next] == -1) continue;
    if (row >= num_rows) return next;
    Part part{};
    part.load_slowly(feature.rows + row * pitch, at,
                     static_cast<int>(row_bytes(kType, feature.width)) - at);
    part.template add_to<Team>(sums, bag.weight(next), bag.float8);
  }
  return -1;
}

/// The first `count` of the sums, from element `first` on.
template <class Team>
void store_part(const Team& team, Floats out, int64_t first, const PartSums& sums, int count) {
  uint8_t* const address = out.address(first);
  if (count < kPartColumns || reinterpret_cast<uint64_t>(address) % 16 != 0) {
    RESTRIDE_UNROLL
    for (int c = 0; c < kPartColumns; ++c) {
      if (c < count) out.set(team, first + c, sums[c]);
    }
    return;
  }
  auto* const vectors = reinterpret_cast<Words<16>*>(address);
  std::array<Words<16>, 2> packed{};
  if (out.type == RowType::kFloat32) {
    RESTRIDE_UNROLL
    for (int c = 0; c < kPartColumns; ++c)
      packed[c / 4].words[c % 4] = std::bit_cast<uint32_t>(sums[c]);
    vectors[1] = packed[1];
  } else {
    RESTRIDE_UNROLL
    for (int c = 0; c < kPartColumns; ++c) {
      packed[0].words[c / 2] |= uint32_t{out.narrow(team, sums[c])} << (c % 2 * 16);
    }
  }
  vectors[0] = packed[0];
}

}  // namespace restride::tasks
