#include "plan/move/move.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

namespace restride::plan {
namespace {

template <class Visitor>
void for_each_operand(Move& move, const Visitor& visitor) {
  visitor(move.dst);
  for (Operand& source : move.sources) visitor(source);
}

void reverse_dim(Move& move, int d) {
  for_each_operand(move, [&](Operand& operand) {
    operand.offset_bytes += operand.strides_bytes[d] * (move.shape[d] - 1);
    operand.strides_bytes[d] = -operand.strides_bytes[d];
  });
}

void swap_dims(Move& move, int a, int b) {
  std::swap(move.shape[a], move.shape[b]);
  for_each_operand(move, [&](Operand& operand) {
    std::swap(operand.strides_bytes[a], operand.strides_bytes[b]);
  });
}

void erase_dim(Move& move, int d) {
  move.shape.erase(d);
  for_each_operand(move, [&](Operand& operand) { operand.strides_bytes.erase(d); });
}

bool continues_inner_dim(Move& move, int outer) {
  bool continues = true;
  for_each_operand(move, [&](const Operand& operand) {
    continues &=
        operand.strides_bytes[outer] == operand.strides_bytes[outer + 1] * move.shape[outer + 1];
  });
  return continues;
}

void canonicalize_reduction(Move& move) {
  int kept = move.shape.size() - move.expr.reduced_dims;
  for (int d = move.shape.size() - 1; d >= 0; --d) {
    if (move.shape[d] != 1) continue;
    erase_dim(move, d);
    if (d < kept) --kept;
  }
  const Dims& strides = leading_source(move).strides_bytes;
  const auto distance = [&](int d) { return static_cast<uint64_t>(std::abs(strides[d]) - 1); };
  for (int d = 1; d < move.shape.size(); ++d) {
    for (int i = d; i > 0 && i != kept && distance(i - 1) < distance(i); --i)
      swap_dims(move, i - 1, i);
  }
  for (int d = move.shape.size() - 2; d >= 0; --d) {
    if (d + 1 == kept || !continues_inner_dim(move, d)) continue;
    move.shape[d + 1] *= move.shape[d];
    erase_dim(move, d);
    if (d < kept) --kept;
  }
  const auto insert_dim = [&](int d) {
    move.shape.insert(d, 1);
    for_each_operand(move, [&](Operand& operand) { operand.strides_bytes.insert(d, 0); });
  };
  if (kept == 0) insert_dim(kept++);
  if (kept == move.shape.size()) insert_dim(kept);
  move.expr.reduced_dims = move.shape.size() - kept;
}

std::string to_string(const Operand& operand) {
  return fmt::format("#{}{:+} {} {}", operand.buffer, operand.offset_bytes,
                     to_string(operand.dtype), to_string(operand.strides_bytes));
}

}  // namespace

Operand Operand::of(int buffer, DType dtype, const Layout& layout, const Dims& start) {
  Operand operand{.buffer = buffer, .dtype = dtype, .strides_bytes = layout.strides()};
  const int64_t element_bytes = itemsize(dtype);
  for (int64_t& stride : operand.strides_bytes) stride *= element_bytes;
  operand.offset_bytes = dot(start, operand.strides_bytes);
  return operand;
}

std::array<int64_t, 5> Expr::words() const {
  const auto [low, high] = std::bit_cast<std::array<int64_t, 2>>(value);
  return {reduced_dims << 16 | static_cast<int64_t>(kind) << 8 | static_cast<int64_t>(op), divisor,
          std::bit_cast<int64_t>(factor), low, high};
}

Dims written_shape(const Move& move) {
  Dims shape = move.shape;
  for (int d = shape.size() - move.expr.reduced_dims; d < shape.size(); ++d) {
    if (move.dst.strides_bytes[d] == 0) shape[d] = 1;
  }
  return shape;
}

const Operand& leading_source(const Move& move) {
  if (move.sources.empty()) return move.dst;
  return *std::ranges::max_element(
      move.sources, {}, [&](const Operand& source) { return distinct_bytes(move.shape, source); });
}

bool reduces_columns(const Move& move) {
  // Scattered loads meet in the cache, and scattered stores cost more.
  if (move.dst.strides_bytes.back() == itemsize(move.dst.dtype)) return false;
  return nearest_first(leading_source(move).strides_bytes)[0] ==
         move.shape.size() - move.expr.reduced_dims - 1;
}

void canonicalize(Move& move) {
  if (move.expr.reduced_dims > 0) return canonicalize_reduction(move);
  for (int d = move.shape.size() - 1; d >= 0; --d) {
    if (move.shape[d] == 1) {
      erase_dim(move, d);
    } else if (move.dst.strides_bytes[d] < 0) {
      reverse_dim(move, d);
    }
  }
  const Dims& strides = move.dst.strides_bytes;
  for (int d = 1; d < move.shape.size(); ++d) {
    for (int i = d; i > 0 && strides[i - 1] < strides[i]; --i) swap_dims(move, i - 1, i);
  }
  for (int d = move.shape.size() - 2; d >= 0; --d) {
    if (!continues_inner_dim(move, d)) continue;
    move.shape[d + 1] *= move.shape[d];
    erase_dim(move, d);
  }
  if (move.shape.empty()) {
    move.shape = {1};
    for_each_operand(move, [](Operand& o) { o.strides_bytes = {itemsize(o.dtype)}; });
  }
  if (move.expr.kind == Expr::Kind::kReduce && move.sources.size() == 1 && move.expr.divisor == 1 &&
      move.expr.factor == 1) {
    move.expr = Expr();
  }
}

std::vector<int> nearest_first(const Dims& strides) {
  std::vector<int> order(strides.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int d) { return static_cast<uint64_t>(std::abs(strides[d]) - 1); });
  return order;
}

Move sliced(Move move, int d, Interval range) {
  move.shape[d] = range.size();
  for_each_operand(move, [&](Operand& o) { o.offset_bytes += range.begin * o.strides_bytes[d]; });
  return move;
}

int64_t distinct_bytes(const Dims& shape, const Operand& operand) {
  int64_t bytes = itemsize(operand.dtype);
  for (int d = 0; d < shape.size(); ++d) bytes *= operand.strides_bytes[d] == 0 ? 1 : shape[d];
  return bytes;
}

std::vector<int64_t> value_key(const Move& move) {
  std::vector<int64_t> key = {static_cast<int64_t>(move.dst.dtype), move.shape.size()};
  const auto append = [&](const auto& words) { key.insert(key.end(), words.begin(), words.end()); };
  append(move.expr.words());
  if (move.expr.formula) {
    key.push_back(std::ssize(*move.expr.formula));
    for (const Instruction& step : *move.expr.formula) {
      key.insert(key.end(), {static_cast<int64_t>(step.kind), static_cast<int64_t>(step.op),
                             static_cast<int64_t>(step.dtype)});
      append(step.args);
      append(std::bit_cast<std::array<int64_t, 2>>(step.value));
    }
  }
  append(move.shape);
  append(move.dst.strides_bytes);
  for (const Operand& source : move.sources) {
    key.insert(key.end(), {source.buffer, static_cast<int64_t>(source.dtype), source.offset_bytes});
    append(source.strides_bytes);
  }
  return key;
}

std::string action_of(const Move& move) {
  if (move.expr.formula) return summarize(*move.expr.formula);
  std::string action = move.expr.kind == Expr::Kind::kFill ? "fill" : "copy";
  if (move.expr.kind == Expr::Kind::kReduce) action = to_string(move.expr.op);
  if (move.expr.factor != 1) action += fmt::format("*{}", move.expr.factor);
  if (move.expr.divisor != 1) action += fmt::format("/{}", move.expr.divisor);
  return action;
}

std::string to_string(const Move& move) {
  std::string text =
      fmt::format("{} {}: {}", action_of(move), to_string(move.shape), to_string(move.dst));
  for (const Operand& source : move.sources) {
    text += (&source == move.sources.data() ? " <- " : ", ") + to_string(source);
  }
  return text;
}

}  // namespace restride::plan
