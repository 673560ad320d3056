#pragma once

// A bag's sums. Each column is summed in float32 in the order of the ids, as
// sum = fma(weight × scale, code, sum + weight × bias), on every backend.

#include "tasks/quantize.h"
#include "tasks/row_parts.h"

namespace restride::tasks {

struct BagIds {
  Ints ids{};
  const float* weights = nullptr;
  Float8Format float8{};
};

/// The plain way, for any table: one column's sum with one more row.
template <class Team>
float add_value(float sum, float weight, RowType type, const uint8_t* row, int column,
                Float8Format float8) {
  const int bits = bits_of(type);
  if (is_quantized(type)) {
    const Scaling scaling = read_scaling<typename Team::Half>({bits}, row);
    const uint32_t code = code_at(row + header_bytes(type), column, bits);
    return std::fma(weight * scaling.scale, static_cast<float>(code), sum + weight * scaling.bias);
  }
  const uint8_t* const at = row + column * (bits / 8);
  const uint32_t word = bits == 32 ? load_bytes<4>(at) : (bits == 16 ? load_bytes<2>(at) : *at);
  return std::fma(weight, decode_float<Team>(type, word, float8), sum);
}

inline constexpr int kMostRoundRows = 4;

/// A *round* is the parts that a thread loads before it waits for the first.
template <class Part>
class Rounds {
 public:
  /// As many as fit 16 registers.
  static constexpr int kRows =
      smaller(kMostRoundRows, 64 / (Part::kBytes + header_bytes(Part::kType)));

  Rounds(const Feature& feature, Ints ids, int column)
      : place_(feature, column),
        ids_(ids),
        first_id_(static_cast<uint32_t>(feature.first_id)),
        num_rows_(static_cast<uint32_t>(feature.num_rows)) {}

  /// Calls `visit(i, part)` for the ids from `next` on, unless the table lacks any of them.
  template <class Visit>
  bool run_whole(int64_t next, const Visit& visit) const {
    const Rows rows = find_rows(next, kRows);
    bool has_all = true;
    RESTRIDE_UNROLL
    for (int k = 0; k < kRows; ++k) has_all &= rows[k] < num_rows_;
    if (!has_all) return false;
    std::array<Part, kRows> parts;
    RESTRIDE_UNROLL
    for (int k = 0; k < kRows; ++k) parts[k] = place_.load(rows[k]);
    RESTRIDE_UNROLL
    for (int k = 0; k < kRows; ++k) visit(next + k, parts[k]);
    return true;
  }

  /// Calls `visit(i, part, is_there)` for the first ids of `range`. A missing part is zeros.
  template <class Visit>
  void run_any(Range range, const Visit& visit) const {
    const auto count = static_cast<int>(smaller<int64_t>(range.size(), kRows));
    const Rows rows = find_rows(range.begin, count);
    std::array<Part, kRows> parts;
    RESTRIDE_UNROLL
    for (int k = 0; k < kRows; ++k) {
      if (rows[k] < num_rows_) parts[k] = place_.load(rows[k]);
    }
    RESTRIDE_UNROLL
    for (int k = 0; k < kRows; ++k) {
      if (k < count) visit(range.begin + k, parts[k], rows[k] < num_rows_);
    }
  }

 private:
  using Rows = std::array<uint32_t, kRows>;

  /// Not below `num_rows_` for an id that is pruned or bad, or after the first `count`.
  Rows find_rows(int64_t next, int count) const {
    Rows rows{};
    ids_.visit([&](const auto* all) {
      all += next;
      RESTRIDE_UNROLL
      for (int k = 0; k < kRows; ++k) {
        const int64_t id = k < count ? all[k] : -1;
        const bool fits = sizeof(*all) == 4 || id >> 32 == 0;
        rows[k] = (fits ? static_cast<uint32_t>(id) : ~0U) - first_id_;
      }
    });
    return rows;
  }

  Part::Place place_;
  Ints ids_;
  uint32_t first_id_;
  uint32_t num_rows_;
};

/// Adds the rows of `range` to `sums`, and says whether the table has them all.
template <class Part, bool kHasWeights, class Team>
bool pool_part(const Rounds<Part>& rounds, const BagIds& bag, Range range,
               typename Part::Sums& sums) {
  constexpr int kRows = Rounds<Part>::kRows;
  constexpr bool kShrinks = is_quantized(Part::kType) && !kHasWeights && Team::kHasFastSubnormals;
  const auto add = [&](int64_t i, const Part& part) {
    if constexpr (kShrinks) {
      part.template add_shrunk_to<Team>(sums);
    } else {
      part.template add_to<Team>(sums, kHasWeights ? bag.weights[i] : 1.0F, bag.float8);
    }
  };
  RESTRIDE_NO_UNROLL
  while (range.size() >= kRows && rounds.run_whole(range.begin, add)) range.begin += kRows;
  bool has_all = true;
  RESTRIDE_NO_UNROLL
  for (; range.begin < range.end; range.begin += kRows) {
    rounds.run_any(range, [&](int64_t i, const Part& part, bool is_there) {
      has_all &= is_there;
      if (is_there) add(i, part);
    });
  }
  if constexpr (kShrinks) {
    RESTRIDE_UNROLL
    for (int c = 0; c < Part::kColumns; ++c) sums[c] *= 1 / Part::shrink(c);
  }
  return has_all;
}

}  // namespace restride::tasks
