#include "plan/fusion/index_map.h"

#include <algorithm>
#include <cstdlib>

namespace restride::plan {
namespace {

constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

/// Drops the loops of one round, whose steps could otherwise grow without bound.
Piece without_single_rounds(Piece piece) {
  for (int k = piece.loops.size() - piece.reduced - 1; k >= 0; --k) {
    if (piece.loops[k] != 1) continue;
    piece.loops.erase(k);
    for (Affine& index : piece.map) index.steps.erase(k);
  }
  return piece;
}

/// `low` is an index that should stay within [0, size), and does not.
Split split_wrapping(const Affine& low, const Dims& loops, int64_t size) {
  for (int k = 0; k < loops.size() && loops.size() < kMaxDims; ++k) {
    const int64_t step = std::abs(low.steps[k]);
    if (step == 0 || size % step != 0 || loops[k] <= size / step) continue;
    // Rounds of the inner loop must each fill one row exactly.
    const int64_t period = size / step;
    const int64_t phase = (low.steps[k] > 0 ? low.base : size - 1 - low.base) / step;
    const int64_t head = (period - phase) % period;
    const int64_t tail = (loops[k] - head) % period;
    if (head == 0 && tail == 0) return {k, period};
    return {k, 0, {head > 0 ? head : loops[k] - tail}};
  }
  const Interval range = low.range(loops);
  const int64_t boundary = range.end > size ? size : 0;
  return split_at(low, loops, {&boundary, 1});
}

}  // namespace

void Affine::add(const Affine& other, int64_t factor) {
  base += factor * other.base;
  for (int k = 0; k < steps.size(); ++k) steps[k] += factor * other.steps[k];
}

Interval Affine::range(const Dims& loops) const {
  Interval range{base, base + 1};
  for (int k = 0; k < loops.size(); ++k) {
    (steps[k] < 0 ? range.begin : range.end) += steps[k] * (loops[k] - 1);
  }
  return range;
}

bool depends_on(const IndexMap& map, int loop) {
  return std::ranges::any_of(map, [&](const Affine& index) { return index.steps[loop] != 0; });
}

Affine linearize(const IndexMap& map, const Dims& strides, int64_t offset, int num_loops) {
  Affine result{offset, Dims::filled(num_loops, 0)};
  for (int d = 0; d < strides.size(); ++d) result.add(map[d], strides[d]);
  return result;
}

Split split_at(const Affine& index, const Dims& loops, std::span<const int64_t> boundaries) {
  const auto* largest =
      std::ranges::max_element(index.steps, {}, [](int64_t s) { return std::abs(s); });
  Split split{static_cast<int>(largest - index.steps.begin())};
  const int64_t step = *largest;
  Dims others = loops;
  others[split.loop] = 1;
  const Interval first_round = index.range(others);
  // Cut where a round's first and last value each cross. What lies between straddles the boundary,
  // and is cut along another loop once it is a single round.
  for (const int64_t boundary : boundaries) {
    for (const int64_t value : {first_round.begin, first_round.end - 1}) {
      const int64_t cut =
          step > 0 ? ceil_div(boundary - value, step) : floor_div(value - boundary, -step) + 1;
      if (0 < cut && cut < loops[split.loop]) split.cuts.push_back(cut);
    }
  }
  if (split.cuts.empty()) split.cuts = {loops[split.loop] / 2};
  std::ranges::sort(split.cuts);
  split.cuts.erase(std::unique(split.cuts.begin(), split.cuts.end()), split.cuts.end());
  return split;
}

std::variant<IndexMap, Split> unravel(Affine flat, const Dims& loops, const Dims& shape) {
  IndexMap map(shape.size(), flat);
  for (int d = shape.size() - 1; d > 0; --d) {
    Affine& low = map[d];
    low.base = flat.base % shape[d];
    flat.base /= shape[d];
    for (int k = 0; k < loops.size(); ++k) {
      low.steps[k] = flat.steps[k] % shape[d];
      flat.steps[k] /= shape[d];
    }
    const Interval range = low.range(loops);
    if (range.begin < 0 || range.end > shape[d]) return split_wrapping(low, loops, shape[d]);
  }
  if (!map.empty()) map[0] = flat;
  return map;
}

Piece Piece::whole(const Dims& shape) {
  Piece piece{shape, IndexMap(shape.size(), {0, Dims::filled(shape.size(), 0)})};
  for (int d = 0; d < shape.size(); ++d) piece.map[d].steps[d] = 1;
  return without_single_rounds(std::move(piece));
}

std::vector<Piece> Piece::split(const Split& how) const {
  const int k = how.loop;
  if (how.inner_size > 0) {
    Piece piece = *this;
    if (k >= loops.size() - reduced) ++piece.reduced;
    piece.loops[k] = how.inner_size;
    piece.loops.insert(k, loops[k] / how.inner_size);
    for (Affine& index : piece.map) index.steps.insert(k, index.steps[k] * how.inner_size);
    return {piece};
  }
  std::vector<Piece> pieces;
  int64_t begin = 0;
  for (size_t i = 0; i <= how.cuts.size(); ++i) {
    const int64_t end = i < how.cuts.size() ? how.cuts[i] : loops[k];
    Piece piece = *this;
    piece.loops[k] = end - begin;
    for (Affine& index : piece.map) index.base += begin * index.steps[k];
    pieces.push_back(without_single_rounds(std::move(piece)));
    begin = end;
  }
  return pieces;
}

Piece Piece::reducing(const Dims& chosen, int64_t terms) const {
  Piece piece = *this;
  piece.reduced = std::max(chosen.size(), 1);
  const auto rearrange = [&](Dims& values, int64_t added) {
    if (chosen.empty()) values.push_back(added);
    for (int i = 0; i < chosen.size(); ++i) {
      int64_t* const place = values.begin() + chosen[i] - i;
      std::rotate(place, place + 1, values.end());
    }
  };
  rearrange(piece.loops, terms);
  for (Affine& index : piece.map) rearrange(index.steps, 0);
  return piece;
}

Piece Piece::without_reduction() const {
  Piece piece = *this;
  for (int k = loops.size() - reduced; k < loops.size(); ++k) {
    if (!depends_on(map, k)) piece.loops[k] = 1;
  }
  piece.reduced = 0;
  return without_single_rounds(std::move(piece));
}

}  // namespace restride::plan
