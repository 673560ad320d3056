#pragma once

// Every op here changes only its output. Inputs have any strides and may overlap the output: the
// result is that of reading all inputs first. An output that is read-only or overlaps itself is
// refused before anything is written. New results are row-major and share no memory with inputs.
// Work goes on the current stream of the tensors' device, whichever device is current, and only
// `copy` takes tensors on different ones.
// An `out` has the result's shape and any layout; the result is cast to its dtype.

#include <optional>
#include <vector>

#include "restride/core/reduce_op.h"
#include "restride/core/scalar.h"
#include "restride/runtime/tensor.h"

namespace restride {

/// `src` broadcasts to `dst`. Equal dtypes keep every bit; others are cast as PyTorch casts them.
/// Between devices, it comes after the work on both current streams and before their later work,
/// and does not block the host. Between a device and the host it is complete on return, unless
/// `non_blocking`: then only a pageable source may be touched before the stream is synchronized.
RESTRIDE_API void copy(const Tensor& dst, const Tensor& src, bool non_blocking = false,
                       Where where = Where::current());

/// Refuses a value outside the dtype's range.
RESTRIDE_API void fill(const Tensor& dst, const Scalar& value, Where where = Where::current());

RESTRIDE_API Tensor zeros(const Dims& shape, DType dtype = DType::kFloat32, Device device = {},
                          bool pinned = false, Where where = Where::current());

struct ContiguousOptions {
  std::optional<DType> dtype{};
  const Tensor* out = nullptr;
};

/// A row-major copy, also of a tensor that is row-major already.
RESTRIDE_API Tensor contiguous(const Tensor& x, const ContiguousOptions& options = {},
                               Where where = Where::current());

/// A view where the strides allow one, and else a copy. One size may be -1.
RESTRIDE_API Tensor reshape(const Tensor& x, const Dims& shape, Where where = Where::current());

struct PadOptions {
  Scalar value = 0;
  const Tensor* out = nullptr;
};

/// `amounts` are (before, after) pairs from the last dimension outward. Negative ones crop.
RESTRIDE_API Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts,
                        const PadOptions& options = {}, Where where = Where::current());

struct OutOptions {
  const Tensor* out = nullptr;
};

/// Dtypes promote as in PyTorch, and as there, inputs of shape (0,) are skipped.
RESTRIDE_API Tensor cat(const std::vector<Tensor>& xs, int64_t dim = 0,
                        const OutOptions& options = {}, Where where = Where::current());

/// Combines tensors of one shape and dtype, in order, in one pass. Floats narrower than float32
/// accumulate in float32 and round once, so the result does not depend on the thread count.
RESTRIDE_API Tensor reduce(const std::vector<Tensor>& xs, Reduction op = ReduceOp::kSum,
                           const OutOptions& options = {}, Where where = Where::current());

}  // namespace restride
