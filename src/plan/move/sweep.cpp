#include "plan/move/sweep.h"

#include <algorithm>
#include <map>
#include <optional>

#include "core/arithmetic.h"

namespace restride::plan {
namespace {

using Key = std::vector<int64_t>;

void append(Key& key, const Dims& dims) {
  key.push_back(dims.size());
  key.insert(key.end(), dims.begin(), dims.end());
}

std::vector<Sweep> share_reads(std::span<const Move> moves) {
  std::vector<Sweep> sweeps;
  std::map<Key, size_t> seen;
  for (const Move& move : moves) {
    if (!move.sources.empty() && moves.size() > 1) {
      const auto [found, is_new] = seen.emplace(value_key(move), sweeps.size());
      if (!is_new) {
        sweeps[found->second].targets.push_back(move.dst);
        continue;
      }
    }
    sweeps.push_back({move.shape, {move.dst}, {{0, move.shape.back(), move.sources, move.expr}}});
  }
  return sweeps;
}

int64_t element_bytes(const Sweep& sweep) { return itemsize(sweep.targets[0].dtype); }
int64_t row_bytes(const Sweep& sweep) { return sweep.shape.back() * element_bytes(sweep); }

template <class Visitor>
void for_each_operand(Sweep& sweep, const Visitor& visitor) {
  for (Operand& target : sweep.targets) visitor(target);
  for (Sweep::Part& part : sweep.parts) {
    for (Operand& source : part.sources) visitor(source);
  }
}

/// The sweep as rows that are contiguous in the destination, if it is a plain copy, a fill or a
/// formula with more than one. A box one element wide gets back the last dimension that
/// canonicalize dropped.
std::optional<Sweep> as_rows(Sweep sweep) {
  const Sweep::Part& part = sweep.parts[0];
  if (part.expr.kind == Expr::Kind::kReduce ||
      (part.expr.kind == Expr::Kind::kCopy && part.sources[0].dtype != sweep.targets[0].dtype)) {
    return std::nullopt;
  }
  if (sweep.targets[0].strides_bytes.back() != element_bytes(sweep)) {
    if (sweep.shape.size() == kMaxDims) return std::nullopt;
    sweep.shape.push_back(1);
    sweep.parts[0].extent = 1;
    for_each_operand(sweep, [](Operand& o) { o.strides_bytes.push_back(itemsize(o.dtype)); });
  }
  if (sweep.shape.size() == 1) return std::nullopt;
  return sweep;
}

/// Sweeps with equal keys have equally spaced rows in the same buffers.
Key rows_key(const Sweep& sweep) {
  const Operand& first = sweep.targets[0];
  Move rows{sweep.shape, first, {}, Expr::fill({})};
  rows.shape.back() = 1;
  canonicalize(rows);
  Key key = {static_cast<int64_t>(first.dtype)};
  append(key, rows.shape);
  append(key, rows.dst.strides_bytes);
  for (const Operand& target : sweep.targets) {
    key.insert(key.end(), {target.buffer, target.offset_bytes - first.offset_bytes});
  }
  return key;
}

/// Splits the outer dimensions of `sweep` where `other` has a boundary and it has none: (6, 8)
/// beside (2, 3, 5) becomes (2, 3, 8). False if the sizes do not divide.
bool refine(Sweep& sweep, const Dims& other) {
  int theirs = other.size() - 2;
  int64_t wanted = other[theirs];
  for (int d = sweep.shape.size() - 2; d >= 0; --d) {
    if (wanted == 1) wanted = other[--theirs];
    if (wanted % sweep.shape[d] == 0) {
      wanted /= sweep.shape[d];
      continue;
    }
    if (sweep.shape[d] % wanted != 0 || sweep.shape.size() == kMaxDims) return false;
    sweep.shape.insert(d, sweep.shape[d] / wanted);
    sweep.shape[d + 1] = wanted;
    for_each_operand(sweep,
                     [&](Operand& o) { o.strides_bytes.insert(d, o.strides_bytes[d] * wanted); });
    wanted = 1;
    ++d;  // the outer half may need splitting too
  }
  return true;
}

bool try_join(Sweep& left, Sweep& right, SweepLimits limits) {
  const int64_t last_bytes = left.parts.back().extent * element_bytes(left);
  if (left.targets[0].offset_bytes + row_bytes(left) != right.targets[0].offset_bytes ||
      std::min(last_bytes, row_bytes(right)) >= limits.narrow_bytes ||
      std::max(last_bytes, row_bytes(right)) >= limits.wide_bytes ||
      row_bytes(left) + row_bytes(right) > limits.max_row_bytes || !refine(right, left.shape) ||
      !refine(left, right.shape)) {
    return false;
  }
  right.parts[0].begin = left.shape.back();
  left.shape.back() += right.shape.back();
  left.parts.push_back(std::move(right.parts[0]));
  return true;
}

/// Turns each outer dimension along which all sources repeat into more targets, so that keys and
/// values that serve four heads each are read and computed once.
void share_repeats(Sweep& sweep, SweepLimits limits) {
  for (int d = sweep.shape.size() - 2; d >= 0; --d) {
    const int64_t stride = sweep.targets[0].strides_bytes[d];
    const bool repeats = std::ranges::all_of(sweep.parts, [&](const Sweep::Part& part) {
      return !part.sources.empty() && std::ranges::all_of(part.sources, [&](const Operand& source) {
        return source.strides_bytes[d] == 0;
      });
    });
    if (!repeats || stride < limits.wide_bytes ||
        sweep.shape[d] * std::ssize(sweep.targets) > limits.most_targets)
      continue;
    const size_t count = sweep.targets.size();
    for (size_t i = 0; i < count * (sweep.shape[d] - 1); ++i) {
      Operand next = sweep.targets[i];
      next.offset_bytes += stride;
      sweep.targets.push_back(next);
    }
    sweep.shape.erase(d);
    for_each_operand(sweep, [&](Operand& o) { o.strides_bytes.erase(d); });
  }
}

std::vector<Sweep> join_neighbours(std::vector<Sweep> singles, SweepLimits limits) {
  struct Candidate {
    Sweep rows;
    Sweep original;
  };
  std::vector<Sweep> sweeps;
  std::map<Key, std::map<int64_t, Candidate>> groups;  // each by offset
  for (Sweep& single : singles) {
    if (std::optional<Sweep> rows = as_rows(single)) {
      auto& group = groups[rows_key(*rows)];
      const int64_t offset = rows->targets[0].offset_bytes;
      group.emplace(offset, Candidate{std::move(*rows), std::move(single)});
    } else {
      sweeps.push_back(std::move(single));
    }
  }
  for (auto& [key, group] : groups) {
    for (auto next = group.begin(); next != group.end();) {
      Candidate& first = (next++)->second;
      while (next != group.end() && try_join(first.rows, next->second.rows, limits)) ++next;
      sweeps.push_back(std::move(first.rows.parts.size() > 1 ? first.rows : first.original));
    }
  }
  return sweeps;
}

}  // namespace

bool Sweep::has_formula() const {
  return std::ranges::any_of(parts, [](const Part& part) { return part.expr.formula != nullptr; });
}

std::vector<Sweep> group_into_sweeps(std::span<const Move> moves, SweepLimits limits) {
  std::vector<Sweep> sweeps = share_reads(moves);
  if (limits.narrow_bytes == 0) return sweeps;
  if (sweeps.size() > 1) sweeps = join_neighbours(std::move(sweeps), limits);
  for (Sweep& sweep : sweeps) share_repeats(sweep, limits);
  return sweeps;
}

}  // namespace restride::plan
