#pragma once

// A *part* is the columns of a row that one thread of a lookup loads and adds up.

#include "core/numbers/number_cast.h"
#include "tasks/tables.h"

namespace restride::tasks {

/// Columns that are stored together.
inline constexpr int kOctetColumns = 8;
/// Of a part with the narrow types that is pooled. With fewer, a thread would spend more of its
/// time on finding rows, and more would not fit its registers.
inline constexpr int kPooledColumns = 2 * kOctetColumns;

/// Parts need aligned rows, and count ids in 32 bits.
inline bool has_parts(const Feature& feature) {
  const uint64_t bits = reinterpret_cast<uint64_t>(feature.rows) | feature.pitch;
  return (bits & (bits_of(feature.type) < 8 ? 3 : 15)) == 0 &&
         feature.first_id + feature.num_rows <= 0x7FFFFFFF;
}

template <RowType kRowType, int kCount>
class RowPart {
 public:
  static constexpr RowType kType = kRowType;
  static constexpr int kColumns = kCount;
  static constexpr int kBits = bits_of(kType);
  static constexpr int kBytes = kBits * kColumns / 8;

  using Sums = std::array<float, kColumns>;

  /// Where the part is in every row of a table.
  class Place {
   public:
    Place(const Feature& feature, int column)
        : rows_(feature.rows), pitch_(static_cast<uint32_t>(feature.pitch)) {
      const auto at = static_cast<uint32_t>(header_bytes(kType) + column / 8 * kBits - kEarlyBytes);
      first_ = rows_ == nullptr ? nullptr : rows_ + at;  // a table may have no rows
      has_second_ = at + kFirstBytes < pitch_;
    }

    RowPart load(uint32_t row) const {
      const uint64_t offset = uint64_t{row} * pitch_;
      RowPart part;
      if constexpr (is_quantized(kType)) {
        part.header_ = *reinterpret_cast<const uint32_t*>(rows_ + offset);
      }
      part.load_words<kFirstBytes>(first_ + offset, -kEarlyBytes);
      if constexpr (kSecondBytes > 0) {
        if (has_second_) {
          part.load_words<kSecondBytes>(first_ + offset + kFirstBytes, kFirstBytes - kEarlyBytes);
        }
      }
      return part;
    }

   private:
    const uint8_t* rows_;
    const uint8_t* first_;
    uint32_t pitch_;
    bool has_second_;
  };

  template <class Team>
  void add_to(Sums& sums, float weight, Float8Format float8) const {
    float bias = 0;
    if constexpr (is_quantized(kType)) {
      bias = weight * Team::Half::decode(static_cast<uint16_t>(header_ >> 16));
      weight *= Team::Half::decode(static_cast<uint16_t>(header_));
    }
    RESTRIDE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      sums[c] =
          std::fma(weight, value<Team>(c, float8), is_quantized(kType) ? sums[c] + bias : sums[c]);
    }
  }

  /// The same bits for quantized rows without weights, in three operations instead of four. A code
  /// that is left in place is a tiny float, and its column's sum is kept `shrink` times as large to
  /// match. That is exact, because all terms are multiples of 2^-24.
  template <class Team>
  void add_shrunk_to(Sums& sums) const {
    const float scale = Team::Half::decode(static_cast<uint16_t>(header_)) * 0x1p100F;
    const float bias = Team::Half::decode(static_cast<uint16_t>(header_ >> 16));
    RESTRIDE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      sums[c] = std::fma(scale, std::bit_cast<float>(code(c, kEvenBits)),
                         std::fma(bias, shrink(c), sums[c]));
    }
  }
  static constexpr float shrink(int column) {
    return 0x1p-49F * static_cast<float>(1 << code_place(column, kEvenBits));
  }

 private:
  /// A part takes one or two loads. The header puts quantized codes out of step with wide ones, so
  /// a load of 16 bytes starts a word early.
  static constexpr int kFirstBytes = is_quantized(kType) && kBytes < 16 ? 4 : smaller(kBytes, 16);
  static constexpr int kEarlyBytes = kBytes < 16 ? 0 : header_bytes(kType);
  static constexpr int kSecondBytes = kBytes + kEarlyBytes - kFirstBytes;
  /// Floats whose other bits are 0 are evenly spaced: the subnormals, and one exponent more.
  static constexpr int kEvenBits = 24;

  template <int kSize>
  void load_words(const uint8_t* from, int to_byte) {
    const auto loaded = *reinterpret_cast<const Words<kSize>*>(from);
    RESTRIDE_UNROLL
    for (int w = 0; w < kSize / 4; ++w) {
      if (to_byte / 4 + w >= 0) words_[to_byte / 4 + w] = loaded.words[w];
    }
  }

  /// A column's code, moved down only if it lies beyond the first `room` bits of its word.
  uint32_t code(int column, int room) const {
    const int place = code_place(column, room);
    const uint32_t mask = ((1U << kBits) - 1) << place;
    return words_[column * kBits / 32] >> (column * kBits % 32 - place) & mask;
  }
  static constexpr int code_place(int column, int room) { return column * kBits % 32 % room; }

  /// For quantized types, the code.
  template <class Team>
  float value(int column, Float8Format float8) const {
    if constexpr (is_quantized(kType)) {
      // The code goes into the mantissa of a power of two that makes it count in ones. A
      // conversion would run at an eighth of the speed.
      const uint32_t power = (150U - code_place(column, 16)) << 23;
      return std::bit_cast<float>(power | code(column, 16)) - std::bit_cast<float>(power);
    } else {
      return decode_float<Team>(kType, words_[column * kBits / 32] >> (column * kBits % 32),
                                float8);
    }
  }

  std::array<uint32_t, kBytes / 4> words_{};
  uint32_t header_ = 0;
};

template <RowType kType>
using PooledPart = RowPart<kType, bits_of(kType) <= 8 ? kPooledColumns : kOctetColumns>;

/// Without pooling the stores count most, and neighbours' octets join up. A part is whole words.
template <RowType kType>
using UnpooledPart = RowPart<kType, larger(kOctetColumns, 32 / bits_of(kType))>;

/// Stores `count` of the eight sums from number `kFrom` on, at element `first`.
template <int kFrom, class Team, class Sums>
void store_octet(const Team& team, Floats out, int64_t first, const Sums& sums, int count) {
  uint8_t* const address = out.address(first);
  std::array<float, kOctetColumns> own{};
  RESTRIDE_UNROLL
  for (int c = 0; c < kOctetColumns; ++c) own[c] = sums[kFrom + c];
  if (count < kOctetColumns || reinterpret_cast<uint64_t>(address) % 16 != 0) {
    // Registers have no index, so they move up instead.
    RESTRIDE_NO_UNROLL
    for (int done = 0; done < smaller(count, kOctetColumns); ++done) {
      out.set(team, first + done, own[0]);
      RESTRIDE_UNROLL
      for (int c = 1; c < kOctetColumns; ++c) own[c - 1] = own[c];
    }
    return;
  }
  auto* const vectors = reinterpret_cast<Words<16>*>(address);
  const auto narrow = [&]<class Codec>(Codec) {
    Words<16> packed{};
    RESTRIDE_UNROLL
    for (int w = 0; w < 4; ++w) packed.words[w] = encode_pair<Codec>(own[2 * w], own[2 * w + 1]);
    *vectors = packed;
  };
  if (out.type == RowType::kFloat16) {
    narrow(typename Team::Half{});
  } else if (out.type == RowType::kBFloat16) {
    narrow(typename Team::BFloat{});
  } else {
    RESTRIDE_UNROLL
    for (int v = 0; v < 2; ++v) {
      Words<16> packed{};
      RESTRIDE_UNROLL
      for (int c = 0; c < 4; ++c) packed.words[c] = std::bit_cast<uint32_t>(own[4 * v + c]);
      vectors[v] = packed;
    }
  }
}

/// The same for all of a part's sums.
template <class Team, class Sums>
void store_part(const Team& team, Floats out, int64_t first, const Sums& sums, int count) {
  store_octet<0>(team, out, first, sums, count);
  if constexpr (sizeof(Sums) > kOctetColumns * sizeof(float)) {
    store_octet<kOctetColumns>(team, out, first + kOctetColumns, sums, count - kOctetColumns);
  }
}

}  // namespace restride::tasks
