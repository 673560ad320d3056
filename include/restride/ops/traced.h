#pragma once

// The expression builder: inside a function given to `fuse`, ops on Traced values only record what
// is to be computed. They mean what the ops of the same names on Tensor do.

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "restride/core/pointwise.h"
#include "restride/runtime/tensor.h"

namespace restride {

class Argument;

/// A tensor whose values do not exist yet. Like a Tensor it is a view: writing to it shows in the
/// views that share its elements, and in the function's input if it is one.
class RESTRIDE_API Traced {
 public:
  struct State;
  explicit Traced(std::shared_ptr<State> state) : state_(std::move(state)) {}

  const Dims& shape() const;
  /// Those that it would have in memory, which decide what its views are.
  const Dims& strides() const;
  int ndim() const { return shape().size(); }
  DType dtype() const;
  Device device() const;

  Traced slice(int64_t dim, std::optional<int64_t> start, std::optional<int64_t> stop,
               int64_t step = 1) const;
  Traced select(int64_t dim, int64_t index) const;
  Traced unsqueeze(int64_t dim) const;
  Traced permute(const Dims& dims) const;
  Traced transpose(int64_t dim0, int64_t dim1) const;
  Traced expand(const Dims& shape) const;
  /// A view where the strides allow one, counting a computed value as row-major.
  Traced reshape(const Dims& shape) const;
  Traced view(const Dims& shape) const;
  Traced flip(const Dims& dims) const;
  /// Any view that stays among this one's elements. `offset` counts from its first.
  Traced as_strided(const Dims& shape, const Dims& strides, int64_t offset = 0) const;

  Traced clone() const;
  /// A copy in a memory format, such as channels last. It has those strides as a result too.
  Traced with_strides(const Dims& strides) const;
  /// Rounds, unless it has that dtype already.
  Traced to(DType dtype) const;
  /// `src` broadcasts, and is rounded to this dtype.
  const Traced& copy_(const Argument& src) const;

  const std::shared_ptr<State>& state() const { return state_; }

 private:
  std::shared_ptr<State> state_;
};

/// An operand. A Tensor beside Traced values is read each time the fused function runs.
class Argument {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Argument(Traced traced) : value(std::move(traced)) {}
  Argument(Tensor tensor) : value(std::move(tensor)) {}
  template <std::convertible_to<Scalar> Number>
  Argument(const Number& number) : value(Scalar(number)), is_bool(std::same_as<Number, bool>) {}
  // NOLINTEND(google-explicit-constructor)

  std::variant<Traced, Tensor, Scalar> value;
  bool is_bool = false;
};

/// In the lists, at least one is Traced.
namespace traced {

RESTRIDE_API Traced apply(Pointwise op, const std::vector<Argument>& operands);
RESTRIDE_API Traced cat(const std::vector<Argument>& xs, int64_t dim = 0);
RESTRIDE_API Traced stack(const std::vector<Argument>& xs, int64_t dim = 0);

/// New values of the function that `like` belongs to.
RESTRIDE_API Traced full(const Traced& like, const Dims& shape, const Scalar& value, DType dtype);
/// 0, 1, 2 and so on, as int64.
RESTRIDE_API Traced arange(const Traced& like, int64_t count);

}  // namespace traced

enum class PadMode : uint8_t {
  kReflect,    // 1 2 3 becomes 3 2 | 1 2 3 | 2 1
  kReplicate,  // 1 1 | 1 2 3 | 3 3
  kCircular,   // 2 3 | 1 2 3 | 1 2
};

RESTRIDE_API Traced view_as_real(const Traced& x);
RESTRIDE_API Traced view_as_complex(const Traced& x);
RESTRIDE_API Traced pad(const Traced& x, const std::vector<int64_t>& amounts,
                        const Scalar& value = 0);
RESTRIDE_API Traced pad(const Traced& x, const std::vector<int64_t>& amounts, PadMode mode);
/// From (..., C * r * r, H, W) to (..., C, H * r, W * r).
RESTRIDE_API Traced pixel_shuffle(const Traced& x, int64_t factor);
/// Without `dims`, over the flattened tensor.
RESTRIDE_API Traced roll(const Traced& x, const Dims& shifts, const Dims& dims = {});
RESTRIDE_API Traced repeat(const Traced& x, const Dims& times);

// Reductions over `dims`, or without any over all. Only shapes and strides decide the order of a
// sum's terms. For blocks, reshape so that a block has dimensions of its own.

/// Integers and bools give int64.
RESTRIDE_API Traced sum(const Traced& x, const Dims& dims, bool keepdim = false);
RESTRIDE_API Traced mean(const Traced& x, const Dims& dims, bool keepdim = false);
/// NaN if any element is.
RESTRIDE_API Traced amax(const Traced& x, const Dims& dims, bool keepdim = false);
RESTRIDE_API Traced amin(const Traced& x, const Dims& dims, bool keepdim = false);
/// The squared distances from the mean, divided by their number less `correction`.
RESTRIDE_API Traced var(const Traced& x, const Dims& dims, bool keepdim = false,
                        double correction = 1);

}  // namespace restride
