#pragma once

// Pointwise math, with PyTorch's broadcasting and promotion, and the ops that are built on fusion.
// On Tensors and numbers they run at once, under the rules of ops.h; with a Traced they are
// recorded.

#include <concepts>
#include <vector>

#include "restride/ops/ops.h"
#include "restride/ops/traced.h"

namespace restride {

/// At least one operand is a Tensor, and none is Traced.
RESTRIDE_API Tensor apply(Pointwise op, const std::vector<Argument>& operands,
                          const OutOptions& options = {}, Where where = Where::current());
/// Writes to the first operand, whose shape and kind of number must hold the result.
RESTRIDE_API void apply_in_place(Pointwise op, const std::vector<Argument>& operands,
                                 Where where = Where::current());

RESTRIDE_API Tensor stack(const std::vector<Tensor>& xs, int64_t dim = 0,
                          const OutOptions& options = {}, Where where = Where::current());
RESTRIDE_API Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims = {},
                         Where where = Where::current());
RESTRIDE_API Tensor repeat(const Tensor& x, const Dims& times, Where where = Where::current());
RESTRIDE_API Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, PadMode mode,
                        const OutOptions& options = {}, Where where = Where::current());
RESTRIDE_API Tensor pixel_shuffle(const Tensor& x, int64_t factor, Where where = Where::current());
RESTRIDE_API Tensor sum(const Tensor& x, const Dims& dims, bool keepdim = false,
                        Where where = Where::current());
RESTRIDE_API Tensor mean(const Tensor& x, const Dims& dims, bool keepdim = false,
                         Where where = Where::current());
RESTRIDE_API Tensor amax(const Tensor& x, const Dims& dims, bool keepdim = false,
                         Where where = Where::current());
RESTRIDE_API Tensor amin(const Tensor& x, const Dims& dims, bool keepdim = false,
                         Where where = Where::current());
RESTRIDE_API Tensor var(const Tensor& x, const Dims& dims, bool keepdim = false,
                        double correction = 1, Where where = Where::current());

// Templates, so that `{}` means no Tensors.
template <std::same_as<Traced> T = Traced>
Traced cat(const std::vector<T>& xs, int64_t dim = 0) {
  return traced::cat({xs.begin(), xs.end()}, dim);
}
template <std::same_as<Traced> T = Traced>
Traced stack(const std::vector<T>& xs, int64_t dim = 0) {
  return traced::stack({xs.begin(), xs.end()}, dim);
}

template <class T>
concept TensorLike = std::same_as<T, Tensor> || std::same_as<T, Traced>;

template <class... Ts>
concept Operands =
    (TensorLike<Ts> || ...) && ((TensorLike<Ts> || std::convertible_to<Ts, Scalar>) && ...);

namespace detail {

RESTRIDE_API std::vector<int64_t> split_points(const Dims& shape, const std::vector<int64_t>& sizes,
                                               int64_t dim);
RESTRIDE_API std::vector<int64_t> split_sizes(const Dims& shape, int64_t size, int64_t dim);
RESTRIDE_API std::vector<int64_t> chunk_sizes(const Dims& shape, int64_t chunks, int64_t dim);

template <class... Ts>
auto dispatch(Pointwise op, Where where, const Ts&... operands) {
  if constexpr ((std::same_as<Ts, Traced> || ...)) {
    return traced::apply(op, {Argument(operands)...});
  } else {
    return restride::apply(op, {Argument(operands)...}, {}, where);
  }
}

}  // namespace detail

/// Views of the given sizes, which add up to the dimension.
template <TensorLike T>
std::vector<T> split(const T& x, const std::vector<int64_t>& sizes, int64_t dim = 0) {
  const std::vector<int64_t> points = detail::split_points(x.shape(), sizes, dim);
  std::vector<T> pieces;
  pieces.reserve(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i)
    pieces.push_back(x.slice(dim, points[i], points[i + 1]));
  return pieces;
}

/// At most `chunks` views of one size, and a smaller last one, as in PyTorch.
template <TensorLike T>
std::vector<T> chunk(const T& x, int64_t chunks, int64_t dim = 0) {
  return split(x, detail::chunk_sizes(x.shape(), chunks, dim), dim);
}

// A function for each op in restride/core/pointwise.h, such as `exp(x)` and `add(a, b)`. An
// operator cannot take a Where, so a race report has its line only if the function is used.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define RESTRIDE_UNARY(op, name, ...)                  \
  template <TensorLike T>                              \
  T name(const T& x, Where where = Where::current()) { \
    return detail::dispatch(Pointwise::op, where, x);  \
  }
#define RESTRIDE_BINARY(op, name, ...)                                \
  template <class A, class B>                                         \
    requires Operands<A, B>                                           \
  auto name(const A& a, const B& b, Where where = Where::current()) { \
    return detail::dispatch(Pointwise::op, where, a, b);              \
  }
#define RESTRIDE_WRITTEN_OUT(...)
#define RESTRIDE_OPERATOR(name, symbol)          \
  template <class A, class B>                    \
    requires Operands<A, B>                      \
  auto operator symbol(const A& a, const B& b) { \
    return name(a, b);                           \
  }
#define RESTRIDE_ARITHMETIC(op, name, symbol, in_place)        \
  RESTRIDE_OPERATOR(name, symbol)                              \
  template <TensorLike A, class B>                             \
    requires Operands<A, B>                                    \
  A operator in_place(const A& a, const B& b) {                \
    apply_in_place(Pointwise::op, {Argument(a), Argument(b)}); \
    return a;                                                  \
  }
// NOLINTEND(bugprone-macro-parentheses)

RESTRIDE_POINTWISE_OPS(RESTRIDE_UNARY, RESTRIDE_BINARY, RESTRIDE_WRITTEN_OUT)
RESTRIDE_ARITHMETIC(kAdd, add, +, +=)
RESTRIDE_ARITHMETIC(kSub, sub, -, -=)
RESTRIDE_ARITHMETIC(kMul, mul, *, *=)
RESTRIDE_ARITHMETIC(kDiv, div, /, /=)
RESTRIDE_OPERATOR(lt, <)
RESTRIDE_OPERATOR(le, <=)
RESTRIDE_OPERATOR(gt, >)
RESTRIDE_OPERATOR(ge, >=)

#undef RESTRIDE_UNARY
#undef RESTRIDE_BINARY
#undef RESTRIDE_WRITTEN_OUT
#undef RESTRIDE_OPERATOR
#undef RESTRIDE_ARITHMETIC

template <TensorLike T>
T operator-(const T& x) {
  return neg(x);
}

template <TensorLike Condition, class A, class B>
  requires Operands<Condition, A, B>
auto where(const Condition& condition, const A& a, const B& b, Where site = Where::current()) {
  return detail::dispatch(Pointwise::kWhere, site, condition, a, b);
}

/// The upper bound wins if it is the lower one. NaN stays.
template <TensorLike T, class Low, class High>
auto clamp(const T& x, const Low& low, const High& high, Where site = Where::current()) {
  return minimum(maximum(x, low, site), high, site);
}

template <TensorLike T, TensorLike Mask>
auto masked_fill(const T& x, const Mask& mask, const Scalar& value, Where site = Where::current()) {
  return where(mask, value, x, site).to(x.dtype());
}

}  // namespace restride
