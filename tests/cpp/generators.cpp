#include "generators.h"

#include "core/numbers/dtype_traits.h"

namespace restride::test {

Layout random_layout(Random& random, const Dims& shape, bool may_broadcast) {
  const Dims order = random.one_in(3) ? Dims() : random.permutation(shape.size());
  Dims strides = shape;
  int64_t stride = 1;
  for (int i = shape.size() - 1; i >= 0; --i) {
    const int d = order.empty() ? i : static_cast<int>(order[i]);
    if (may_broadcast && random.one_in(15)) {
      strides[d] = 0;
      continue;
    }
    if (random.one_in(8)) stride *= random.between(2, 3);
    strides[d] = random.one_in(8) ? -stride : stride;
    stride *= std::max<int64_t>(shape[d], 1) + (random.one_in(4) ? random.between(1, 3) : 0);
  }
  return {shape, strides};
}

Dims random_shape(Random& random, int64_t most_elements) {
  Dims shape;
  for (int64_t d = random.between(0, 5); d > 0; --d) {
    const auto largest = random.pick<int64_t>({3, 5, 20, 70, 300, 3000});
    const int64_t size =
        std::min(random.one_in(6) ? int64_t{1} << random.between(1, 8) : random.between(1, largest),
                 most_elements);
    shape.insert(static_cast<int>(random.between(0, shape.size())), size);
    most_elements /= size;
  }
  return shape;
}

Formula random_formula(Random& random, int num_sources, DType dtype, DType result,
                       bool is_for_cuda) {
  using enum Pointwise;
  const DType wide = is_minifloat(dtype) ? DType::kFloat32 : dtype;
  FormulaBuilder builder;
  std::vector<int> values = {builder.constant(encode_element(wide, 3), wide)};
  for (int i = 0; i < num_sources; ++i)
    values.push_back(builder.cast(builder.load(i, dtype), wide));
  for (int64_t steps = random.between(1, 6); steps > 0; --steps) {
    const int a = values.back();
    const int b = random.pick(values);
    std::vector<Pointwise> ops = {kAdd, kSub, kMul,   kAdd,     kSub,    kMul,
                                  kNeg, kAbs, kWhere, kMinimum, kMaximum};
    if (is_floating(wide)) ops.insert(ops.end(), {kDiv, kSqrt, is_for_cuda ? kSqrt : kRsqrt});
    const Pointwise op = random.pick(ops);
    if (op == kWhere) {
      const int mask = builder.apply(random.pick<Pointwise>({kEq, kNe, kLt, kLe, kGt, kGe}), {a, b},
                                     DType::kBool);
      values.push_back(builder.apply(op, {mask, random.pick(values), a}, wide));
    } else if (op <= kSub && arity(op) == 2 && random.one_in(2)) {
      const auto term = [&] {
        return builder.apply(kMul, {random.pick(values), random.pick(values)}, wide);
      };
      values.push_back(builder.apply(op, {random.one_in(2) ? a : term(), term()}, wide));
    } else {
      values.push_back(builder.apply(op, {a, arity(op) == 2 ? b : 0}, wide));
    }
  }
  return builder.finish(builder.cast(values.back(), result));
}

int random_arithmetic(Random& random, FormulaBuilder& builder, const std::vector<int>& leaves,
                      int64_t depth) {
  using enum Pointwise;
  if (depth == 0 || random.one_in(12)) return random.pick(leaves);
  const int a = random_arithmetic(random, builder, leaves, depth - 1);
  const int b = random_arithmetic(random, builder, leaves, depth - 1);
  const Pointwise op = depth == 1 && random.one_in(2)
                           ? kMul
                           : random.pick<Pointwise>({kAdd, kAdd, kSub, kSub, kMul, kDiv});
  return builder.apply(op, {a, b}, DType::kFloat32);
}

}  // namespace restride::test
