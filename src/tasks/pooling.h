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

  /// It takes one or two loads. In a short part, the second is the first once more.
  void load(const uint8_t* row, std::array<const uint8_t*, 2> places) {
    if constexpr (is_quantized(kType)) header = *reinterpret_cast<const uint32_t*>(row);
    if constexpr (kLoadBytes == 2) {
      words[0] = *reinterpret_cast<const uint16_t*>(places[0]);
    } else {
      RESTRIDE_UNROLL
      for (int i = 0; i < kBytes / kLoadBytes; ++i) {
        const auto loaded = *reinterpret_cast<const Words<kLoadBytes>*>(places[i]);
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

  /// The same bits for quantized rows without weights, in three operations instead of four. A code
  /// that is left in place is a subnormal float, and its column's sum is kept `shrink` times as
  /// large to match. That is exact, because all terms are multiples of 2^-24.
  template <class Team>
  void add_shrunk_to(PartSums& sums) const {
    constexpr int kBits = bits_of(kType);
    const float scale = Team::Half::decode(static_cast<uint16_t>(header)) * 0x1p100F;
    const float bias = Team::Half::decode(static_cast<uint16_t>(header >> 16));
    RESTRIDE_UNROLL
    for (int c = 0; c < kPartColumns; ++c) {
      const int at = c * kBits % 32;
      const uint32_t code = words[c * kBits / 32] >> (at / 16 * 16) & ((1U << kBits) - 1)
                                                                          << (at % 16);
      sums[c] = std::fma(scale, std::bit_cast<float>(code), std::fma(bias, shrink(c), sums[c]));
    }
  }
  static constexpr float shrink(int column) {
    return 0x1p-49F * static_cast<float>(1 << column * bits_of(kType) % 16);
  }
};

/// Loads the rows of the next `kRows` ids, and then calls `add(part, i)` for each; but does neither
/// unless all are there. `Row` can count the table's rows.
template <class Part, int kRows, class Row, class Load, class Add>
bool add_rows(const Feature& feature, Ints ids, int64_t next, const Load& load, const Add& add) {
  std::array<Row, kRows> rows{};
  bool has_all = true;
  ids.visit([&](const auto* all) {
    RESTRIDE_UNROLL
    for (int k = 0; k < kRows; ++k) {
      const uint64_t row = feature.row_of(all[next + k]);
      has_all &= row < static_cast<Row>(feature.num_rows);
      rows[k] = static_cast<Row>(row);
    }
  });
  if (!has_all) return false;
  std::array<Part, kRows> parts{};
  RESTRIDE_UNROLL
  for (int k = 0; k < kRows; ++k)
    load(parts[k], uint64_t{rows[k]} * static_cast<uint32_t>(feature.pitch));
  RESTRIDE_UNROLL
  for (int k = 0; k < kRows; ++k) add(parts[k], next + k);
  return true;
}

/// These two say whether all rows were there.
template <class Part, int kRows, class Row, class Load, class Add>
bool for_each_row(const Feature& feature, Ints ids, Range range, const Load& load, const Add& add) {
  bool has_all = true;
  int64_t next = range.begin;
  while (next < range.end) {
    RESTRIDE_NO_UNROLL
    while (kRows > 1 && next + kRows <= range.end &&
           add_rows<Part, kRows, Row>(feature, ids, next, load, add)) {
      next += kRows;
    }
    if (next < range.end) has_all &= add_rows<Part, 1, Row>(feature, ids, next++, load, add);
  }
  return has_all;
}

template <RowType kType, class Team>
bool pool_part(const Feature& feature, const BagIds& bag, Range range, int column, PartSums& sums) {
  using Part = LoadedPart<kType>;
  constexpr int kRows = Team::kSize == 1 ? 1 : (kType == RowType::kFloat32 ? 2 : 4);
  const auto at = static_cast<int>(row_bytes(kType, column));
  const uint8_t* const headers = feature.rows;
  const uint8_t* const values = headers + at;
  const auto add = [&](const Part& part, int64_t i) {
    part.template add_to<Team>(sums, bag.weight(i), bag.float8);
  };
  if (!Part::can_load(feature, column) || feature.num_rows > 0xFFFFFFFF) {
    const int count = static_cast<int>(row_bytes(kType, feature.width)) - at;
    const auto load = [&](Part& part, uint64_t row) { part.load_slowly(headers + row, at, count); };
    return for_each_row<Part, 1, uint64_t>(feature, bag.ids, range, load, add);
  }
  const uint8_t* const rest = values + (at + Part::kBytes <= feature.pitch ? Part::kLoadBytes : 0);
  const auto load = [&](Part& part, uint64_t row) {
    part.load(headers + row, {values + row, rest + row});
  };
  if constexpr (is_quantized(kType) && Team::kHasFastSubnormals) {
    if (bag.weights == nullptr) {
      const bool has_all = for_each_row<Part, kRows, uint32_t>(
          feature, bag.ids, range, load,
          [&](const Part& part, int64_t) { part.template add_shrunk_to<Team>(sums); });
      RESTRIDE_UNROLL
      for (int c = 0; c < kPartColumns; ++c) sums[c] *= 1 / Part::shrink(c);
      return has_all;
    }
  }
  return for_each_row<Part, kRows, uint32_t>(feature, bag.ids, range, load, add);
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
