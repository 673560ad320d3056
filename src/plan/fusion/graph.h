#pragma once

// What a traced function computes, as a graph of immutable nodes. Arguments have been validated.

#include <memory>
#include <optional>
#include <vector>

#include "core/numbers/element.h"
#include "restride/core/layout.h"
#include "restride/core/pointwise.h"

namespace restride::plan {

struct Node;
using NodePtr = std::shared_ptr<const Node>;

/// Strided elements of one of a trace's tensors, counted from its first.
struct BufferView {
  int buffer = 0;
  Layout layout;
};

struct Node {
  enum class Kind : uint8_t {
    kInput,
    kConstant,  // `value`
    kSlice,     // along `dim`, from `start`, by `step`
    kPermute,   // by `order`
    kExpand,    // of dimensions of size 1
    kReshape,
    kStrided,    // the row-major `positions` of its operand
    kPad,        // `start` elements of `value` before `dim`, and the rest after it
    kCat,        // along `dim`
    kCast,       // to `dtype`; a float below 32 bits is rounded only if `rounds`
    kPointwise,  // `op`, on operands of this shape and one dtype
    kReduce,     // by `op` over the dimensions in `order`, which keep size 1
    kStored,     // its operand, computed into a buffer of its own
  };

  Kind kind = Kind::kInput;
  Dims shape{};
  DType dtype = DType::kFloat32;
  std::vector<NodePtr> operands{};
  int dim = 0;
  int64_t start = 0;
  int64_t step = 1;
  Dims order{};
  Pointwise op = Pointwise::kNeg;
  /// In `value_dtype`.
  ElementBytes value{};
  DType value_dtype = DType::kFloat32;
  bool rounds = false;
  Layout positions{};
  /// Where each operand of a cat begins, and then its end.
  std::vector<int64_t> starts{};
  /// A step of a longer reduction. It is a loop however short, so that all lengths share a kernel.
  bool is_step = false;

  /// Set if the node is only a view of an input.
  std::optional<BufferView> view{};
  /// For a reshape, the same values with the reshape moved onto the inputs, if all can view it.
  NodePtr pushed_down{};
  /// It has a dtype below 32 bits, and may hold values that only float32 does.
  bool is_unrounded = false;
  /// Absent if it reads nothing along its last dimension, and so limits nothing.
  std::optional<int64_t> inner_extent{};
  int depth = 0;
  /// Among the nodes that it is computed from.
  bool follows_a_reduction = false;
};

namespace graph {

/// Walks of the graph recurse.
inline constexpr int kMaxDepth = 2000;

NodePtr input(int buffer, const Layout& layout, DType dtype);
/// Without dimensions. For a float below 32 bits it keeps float32's precision.
NodePtr constant(const Scalar& value, DType dtype);
NodePtr slice(const NodePtr& x, int dim, int64_t start, int64_t step, int64_t count);
NodePtr permute(const NodePtr& x, const Dims& order);
/// Broadcasts.
NodePtr expand(const NodePtr& x, const Dims& shape);
NodePtr reshape(const NodePtr& x, const Dims& shape);
/// Any view of a row-major `x`.
NodePtr strided(const NodePtr& x, const Layout& positions);
/// Negative amounts crop.
NodePtr pad(const NodePtr& x, int dim, int64_t before, int64_t after, const ElementBytes& value);
/// Of one dtype.
NodePtr cat(std::vector<NodePtr> xs, int dim);
NodePtr cast(const NodePtr& x, DType dtype, bool rounds);
NodePtr pointwise(Pointwise op, std::vector<NodePtr> operands, DType result);
/// By kAdd, kMinimum or kMaximum, of real numbers. `dims` rise.
NodePtr reduce(const NodePtr& x, Pointwise op, const Dims& dims, bool is_step = false);
NodePtr stored(const NodePtr& x);
/// 0, 1, 2 and so on, as int64.
NodePtr iota(int64_t count);

}  // namespace graph
}  // namespace restride::plan
