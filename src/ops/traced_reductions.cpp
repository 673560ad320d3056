// Reductions of Traced values.

#include <algorithm>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "ops/traced_state.h"
#include "restride/ops/math.h"

namespace restride {
namespace {

class ReducedDims {
 public:
  ReducedDims(std::string_view op, const Traced& x, const Dims& dims, bool keepdim) {
    std::array<bool, kMaxDims> is_named{};
    for (const int64_t dim : dims) {
      // As in PyTorch, a tensor without dimensions has one to reduce.
      bool& named = is_named.at(wrap_dim(op, dim, std::max(x.ndim(), 1)));
      RESTRIDE_CHECK(!named, "{}: dimensions {} name one twice", op, to_string(dims));
      named = true;
    }
    for (int d = 0; d < x.ndim(); ++d) {
      const bool is_reduced = dims.empty() || is_named.at(d);
      if (keepdim || !is_reduced) result_shape_.push_back(is_reduced ? 1 : x.shape()[d]);
      if (!is_reduced) continue;
      dims_.push_back(d);
      terms_ *= x.shape()[d];
    }
  }

  int64_t terms() const { return terms_; }

  Traced reduce(const Traced& x, Pointwise op) const {
    if (is_complex(x.dtype()))
      return complex_of(reduce(x.to(real_dtype(x.dtype())), op), reduce(imag(x), op));
    return ops::make_traced(
        x.state()->tracer,
        plan::graph::reshape(plan::graph::reduce(x.state()->current(), op, dims_), result_shape_));
  }

 private:
  Dims dims_;
  Dims result_shape_;
  int64_t terms_ = 1;
};

void check_inexact(std::string_view op, const Traced& x) {
  RESTRIDE_CHECK(is_floating(real_dtype(x.dtype())),
                 "{}: the dtype is {}; it must be a float or complex", op, to_string(x.dtype()));
}

Traced extreme(std::string_view name, Pointwise op, const Traced& x, const Dims& dims,
               bool keepdim) {
  const ReducedDims reduced(name, x, dims, keepdim);
  RESTRIDE_CHECK(!is_complex(x.dtype()), "{}: the dtype is {}; it must be real", name,
                 to_string(x.dtype()));
  RESTRIDE_CHECK(reduced.terms() > 0,
                 "{}: dimensions {} of shape {} have no elements; it needs at least one", name,
                 to_string(dims), to_string(x.shape()));
  return reduced.reduce(x, op);
}

}  // namespace

Traced sum(const Traced& x, const Dims& dims, bool keepdim) {
  return ReducedDims("sum", x, dims, keepdim)
      .reduce(x.to(is_floating(real_dtype(x.dtype())) ? x.dtype() : DType::kInt64),
              Pointwise::kAdd);
}

Traced mean(const Traced& x, const Dims& dims, bool keepdim) {
  check_inexact("mean", x);
  const ReducedDims reduced("mean", x, dims, keepdim);
  return reduced.reduce(x, Pointwise::kAdd) / reduced.terms();
}

Traced amax(const Traced& x, const Dims& dims, bool keepdim) {
  return extreme("amax", Pointwise::kMaximum, x, dims, keepdim);
}

Traced amin(const Traced& x, const Dims& dims, bool keepdim) {
  return extreme("amin", Pointwise::kMinimum, x, dims, keepdim);
}

Traced var(const Traced& x, const Dims& dims, bool keepdim, double correction) {
  check_inexact("var", x);
  const ReducedDims reduced("var", x, dims, keepdim);
  // In two steps, because the mean of the squares less the square of the mean cancels.
  Traced distance = x - mean(x, dims, /*keepdim=*/true);
  if (is_complex(x.dtype())) distance = abs(distance);
  return reduced.reduce(distance * distance, Pointwise::kAdd) /
         std::max(static_cast<double>(reduced.terms()) - correction, 0.0);
}

}  // namespace restride
