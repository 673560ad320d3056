#include "backends/cpu/x86/body.h"

#include <algorithm>

namespace restride::cpu::x86 {
namespace {

class BodyWriter {
 public:
  BodyWriter(const VectorCode& code, Stride stride)
      : code_(code), vectors_(stride == Stride::kTwoVectors ? 2 : 1) {
    const auto is_wider = [&](int number) {
      const VectorCode::Array array = code.arrays[number];
      return array.role == Role::kElements && array.dtype != DType::kBFloat16;
    };
    has_any_nan_ = std::ranges::any_of(code.steps, [&](const VectorCode::Step& step) {
      return step.op == Op::kLoad && is_wider(static_cast<int>(step.immediate));
    });
    pairs_ = vectors_ == 2 && !has_any_nan_ &&
             std::ranges::none_of(code.stores, is_wider, &VectorCode::Store::array);
  }

  Body write() {
    for (const VectorCode::Step& step : code_.steps) values_.push_back(values_of(step));
    for (int i = 0; i < std::ssize(code_.stores); ++i) store(i);
    return std::move(body_);
  }

 private:
  using Op = VectorCode::Op;
  using Role = VectorCode::Array::Role;
  using Kind = Operation::Kind;
  using Values = std::array<int, 2>;

  int add(Kind kind, std::array<int, 2> args, int array = 0, int vector = 0) {
    body_.push_back({kind, {.args = {args[0], args[1], -1, -1}}, array, vector});
    return static_cast<int>(body_.size()) - 1;
  }
  int add(const VectorCode::Step& step) {
    body_.push_back({Kind::kStep, step});
    return static_cast<int>(body_.size()) - 1;
  }
  int constant(uint32_t bits) { return add({.immediate = bits}); }
  int upper_half(int value) { return add({Op::kAnd, {value, constant(0xFFFF0000), -1, -1}}); }
  int unless_nan(int value, int instead, int otherwise) {
    return add({Op::kSelect,
                {value, value, instead, otherwise},
                static_cast<uint32_t>(VectorCode::Predicate::kUnordered)});
  }

  int biased(int value) {
    if (has_any_nan_) value = unless_nan(value, constant(kQuietNan), value);
    return add(Kind::kBias, {value, -1});
  }

  Values values_of(const VectorCode::Step& step) {
    const auto array = static_cast<int>(step.immediate);
    if (step.op == Op::kConstant) return {add(step), add(step)};
    if (step.op == Op::kLoad && code_.arrays[array].role != Role::kElements)
      return {add(Kind::kUniform, {-1, -1}, array), add(Kind::kUniform, {-1, -1}, array)};
    if (step.op == Op::kLoad && pairs_) {
      const int both = add(Kind::kLoadPairs, {-1, -1}, array);
      return {add({Op::kShiftLeft, {both, -1, -1, -1}, 16}), upper_half(both)};
    }
    Values values{};
    for (int v = 0; v < vectors_; ++v) {
      VectorCode::Step own = step;
      for (int& arg : own.args) arg = arg < 0 ? arg : values_[arg][v];
      if (step.op == Op::kLoad) {
        values[v] = add(Kind::kLoad, {-1, -1}, array, v);
      } else if (step.op == Op::kRound && static_cast<DType>(step.immediate) == DType::kBFloat16) {
        values[v] = upper_half(biased(own.args[0]));
      } else {
        values[v] = add(own);
      }
    }
    return values;
  }

  void store(int number) {
    const auto [value, array, op] = code_.stores[number];
    const Values values = values_[value];
    if (code_.arrays[array].role == Role::kOnePerRow) {
      if (op == Pointwise::kAdd && vectors_ == 2) {
        add(Kind::kAccumulate, {add({Op::kAdd, {values[0], values[1], -1, -1}}), -1}, number);
        return;
      }
      for (int v = 0; v < vectors_; ++v) add(Kind::kAccumulate, {values[v], -1}, number);
    } else if (pairs_) {
      add(Kind::kStorePairs, {add(Kind::kShiftRight, {biased(values[0]), -1}), biased(values[1])},
          array);
    } else {
      const bool is_cut = code_.arrays[array].dtype == DType::kBFloat16;
      for (int v = 0; v < vectors_; ++v) {
        add(Kind::kStore,
            {is_cut ? add(Kind::kShiftRight, {biased(values[v]), -1}) : values[v], -1}, array, v);
      }
    }
  }

  const VectorCode& code_;
  int vectors_;
  /// A NaN made from bfloat16 has nothing in its lower half, so rounding leaves it alone.
  bool has_any_nan_ = false;
  bool pairs_ = false;
  std::vector<Values> values_;
  Body body_;
};

}  // namespace

Body body_of(const VectorCode& code, Stride stride) { return BodyWriter(code, stride).write(); }

}  // namespace restride::cpu::x86
