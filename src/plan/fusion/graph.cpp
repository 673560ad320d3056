#include "plan/fusion/graph.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/shape.h"
#include "plan/fusion/inner_extent.h"
#include "plan/move/move.h"

namespace restride::plan::graph {
namespace {

using Kind = Node::Kind;
using Extent = std::optional<int64_t>;

Extent shared_extent(Extent a, Extent b) {
  if (!a || !b) return a ? a : b;
  return std::gcd(*a, *b);
}

Extent extent_of(const Layout& layout) {
  if (layout.ndim() == 0 || (layout.strides().back() == 0 && layout.shape().back() != 1))
    return std::nullopt;
  return inner_extent(layout);
}

/// A node that has `x`'s values in another arrangement, so far its own.
Node over(Kind kind, const NodePtr& x) {
  return {.kind = kind,
          .shape = x->shape,
          .dtype = x->dtype,
          .operands = {x},
          .is_unrounded = x->is_unrounded,
          .inner_extent = x->inner_extent};
}

NodePtr finish(Node node) {
  if (checked_numel("fuse", node.shape) == 0) node.inner_extent = 0;
  for (const NodePtr& operand : node.operands) {
    node.depth = std::max(node.depth, operand->depth + 1);
    node.follows_a_reduction |=
        operand->follows_a_reduction || operand->kind == Node::Kind::kReduce;
  }
  RESTRIDE_CHECK(node.depth <= kMaxDepth,
                 "fuse: a value is more than {} ops from the inputs; split the function",
                 kMaxDepth);
  return std::make_shared<const Node>(std::move(node));
}

void break_at(Node& node, const Node& x, int dim) {
  if (x.inner_extent) node.inner_extent = inner_extent_after_break(*x.inner_extent, x.shape, dim);
}

Extent resized(const Node& x, int dim, int64_t before, int64_t after) {
  if (!x.inner_extent) return std::nullopt;
  return inner_extent_after_resize(*x.inner_extent, x.shape, dim, before, after);
}

NodePtr push_down(const NodePtr& x, const Dims& shape, std::map<const Node*, NodePtr>& done) {
  if (x->pushed_down) return push_down(x->pushed_down, shape, done);
  if (const auto found = done.find(x.get()); found != done.end()) return found->second;
  Node node = *x;
  node.shape = shape;
  if (x->view) {
    const std::optional<Layout> layout = x->view->layout.reshape(shape);
    return layout ? input(x->view->buffer, *layout, x->dtype) : nullptr;
  }
  if (x->kind != Kind::kPointwise && x->kind != Kind::kCast && x->kind != Kind::kConstant)
    return nullptr;
  for (NodePtr& operand : node.operands) {
    operand = push_down(operand, shape, done);
    if (!operand) return nullptr;
  }
  return done[x.get()] = finish(std::move(node));
}

}  // namespace

NodePtr input(int buffer, const Layout& layout, DType dtype) {
  return finish({.shape = layout.shape(),
                 .dtype = dtype,
                 .view = BufferView{buffer, layout},
                 .inner_extent = extent_of(layout)});
}

NodePtr constant(const Scalar& value, DType dtype) {
  const DType held = computed_in(dtype);
  return finish({.kind = Kind::kConstant,
                 .dtype = dtype,
                 .value = encode_element(held, value),
                 .value_dtype = held,
                 .is_unrounded = held != dtype});
}

NodePtr slice(const NodePtr& x, int dim, int64_t start, int64_t step, int64_t count) {
  if (count <= 1) step = 1;
  if (count == 0) start = 0;
  if (step == 1 && count == x->shape[dim]) return x;
  Node node = over(Kind::kSlice, x);
  node.shape[dim] = count;
  node.dim = dim;
  node.start = start;
  node.step = step;
  if (step == 1) {
    node.inner_extent = resized(*x, dim, -start, start + count - x->shape[dim]);
  } else {
    break_at(node, *x, dim);
  }
  if (x->view) {
    const Layout& layout = x->view->layout;
    Dims strides = layout.strides();
    strides[dim] *= step;
    node.view = {x->view->buffer,
                 Layout(node.shape, strides, layout.offset() + start * layout.strides()[dim])};
  }
  return finish(std::move(node));
}

NodePtr permute(const NodePtr& x, const Dims& order) {
  Node node = over(Kind::kPermute, x);
  node.order = order;
  int last_moved = -1;
  for (int d = 0; d < order.size(); ++d) {
    node.shape[d] = x->shape[static_cast<int>(order[d])];
    if (order[d] != d) last_moved = d;
  }
  if (last_moved < 0) return x;
  break_at(node, *x, last_moved);
  if (x->view) {
    node.view = {x->view->buffer, x->view->layout.permute(order)};
    node.inner_extent = std::max(node.inner_extent, extent_of(node.view->layout));
  }
  return finish(std::move(node));
}

NodePtr expand(const NodePtr& x, const Dims& shape) {
  if (x->shape == shape) return x;
  if (x->kind == Kind::kConstant) {
    Node node = *x;
    node.shape = shape;
    return finish(std::move(node));
  }
  if (x->shape.size() < shape.size()) {
    Dims leading = x->shape;
    while (leading.size() < shape.size()) leading.insert(0, 1);
    return expand(reshape(x, leading), shape);
  }
  Node node = over(Kind::kExpand, x);
  node.shape = shape;
  int last = shape.size() - 1;
  while (shape[last] == x->shape[last]) --last;
  break_at(node, *x, last);
  if (last == shape.size() - 1) node.inner_extent.reset();
  if (x->view) node.view = {x->view->buffer, x->view->layout.expand(shape)};
  return finish(std::move(node));
}

NodePtr reshape(const NodePtr& x, const Dims& shape) {
  if (x->shape == shape) return x;
  if (x->kind == Kind::kReshape && !x->view) return reshape(x->operands[0], shape);
  Node node = over(Kind::kReshape, x);
  node.shape = shape;
  if (x->inner_extent) node.inner_extent = inner_extent_after_reshape(*x->inner_extent, shape);
  std::map<const Node*, NodePtr> done;
  node.pushed_down = push_down(x, shape, done);
  if (node.pushed_down) node.view = node.pushed_down->view;
  return finish(std::move(node));
}

NodePtr strided(const NodePtr& x, const Layout& positions) {
  if (x->view && x->view->layout.is_contiguous()) {
    return input(
        x->view->buffer,
        {positions.shape(), positions.strides(), x->view->layout.offset() + positions.offset()},
        x->dtype);
  }
  Dims order;
  Dims inverse = positions.shape();
  for (const int d : nearest_first(positions.strides())) order.insert(0, d);
  for (int d = 0; d < order.size(); ++d) inverse[static_cast<int>(order[d])] = d;
  if (const Layout sorted = positions.permute(order);
      sorted.numel() == product(x->shape) && sorted.is_contiguous()) {
    return permute(reshape(x, sorted.shape()), inverse);
  }
  Node node = over(Kind::kStrided, x);
  node.shape = positions.shape();
  node.positions = positions;
  node.inner_extent = extent_of(positions);
  if (node.inner_extent) {
    node.inner_extent =
        std::gcd(*shared_extent(node.inner_extent, x->inner_extent), positions.offset());
  }
  return finish(std::move(node));
}

NodePtr pad(const NodePtr& x, int dim, int64_t before, int64_t after, const ElementBytes& value) {
  if (before == 0 && after == 0) return x;
  Node node = over(Kind::kPad, x);
  node.shape[dim] += before + after;
  node.dim = dim;
  node.start = before;
  node.value = value;
  node.value_dtype = x->dtype;
  node.inner_extent = resized(*x, dim, before, after);
  return finish(std::move(node));
}

NodePtr cat(std::vector<NodePtr> xs, int dim) {
  const NodePtr first = xs[0];
  std::erase_if(xs, [&](const NodePtr& x) { return x->shape[dim] == 0; });
  if (xs.size() <= 1) return xs.empty() ? first : xs[0];
  Node node{.kind = Kind::kCat, .shape = first->shape, .dtype = first->dtype, .dim = dim};
  int64_t total = 0;
  for (const NodePtr& x : xs) total += x->shape[dim];
  node.shape[dim] = total;
  int64_t before = 0;
  for (const NodePtr& x : xs) {
    node.inner_extent =
        shared_extent(node.inner_extent, resized(*x, dim, before, total - before - x->shape[dim]));
    node.is_unrounded |= x->is_unrounded;
    node.starts.push_back(before);
    before += x->shape[dim];
  }
  node.starts.push_back(total);
  node.operands = std::move(xs);
  return finish(std::move(node));
}

NodePtr cast(const NodePtr& x, DType dtype, bool rounds) {
  if (x->dtype == dtype && !(rounds && x->is_unrounded)) return x;
  Node node = over(Kind::kCast, x);
  node.dtype = dtype;
  node.rounds = rounds;
  node.is_unrounded = is_minifloat(dtype) && !rounds;
  return finish(std::move(node));
}

NodePtr pointwise(Pointwise op, std::vector<NodePtr> operands, DType result) {
  Node node{.kind = Kind::kPointwise,
            .shape = operands[0]->shape,
            .dtype = result,
            .op = op,
            .is_unrounded = is_minifloat(result)};
  for (const NodePtr& x : operands)
    node.inner_extent = shared_extent(node.inner_extent, x->inner_extent);
  node.operands = std::move(operands);
  return finish(std::move(node));
}

NodePtr reduce(const NodePtr& x, Pointwise op, const Dims& dims, bool is_step) {
  Node node = over(Kind::kReduce, x);
  for (const int64_t d : dims) node.shape[static_cast<int>(d)] = 1;
  node.order = dims;
  node.op = op;
  node.is_step = is_step;
  node.is_unrounded |= op == Pointwise::kAdd && is_minifloat(x->dtype);
  if (!dims.empty()) break_at(node, *x, static_cast<int>(dims.back()));
  return finish(std::move(node));
}

NodePtr stored(const NodePtr& x) { return finish(over(Kind::kStored, x)); }

// Kernels know no index, so numbers are put together from a stored table of hexadecimal digits.
NodePtr iota(int64_t count) {
  constexpr int64_t kBase = 16;
  std::vector<NodePtr> digits(kBase);
  for (int64_t i = 0; i < kBase; ++i) digits[i] = expand(constant(i, DType::kInt64), {1});
  const NodePtr table = stored(cat(std::move(digits), 0));
  NodePtr numbers = table;
  for (int64_t size = kBase; size < count; size *= kBase) {
    Dims shape = numbers->shape;
    shape.insert(0, std::min(kBase, ceil_div(count, size)));
    Dims column = Dims::filled(shape.size(), 1);
    column[0] = shape[0];
    const NodePtr digit = expand(reshape(slice(table, 0, 0, 1, shape[0]), column), shape);
    const NodePtr high = pointwise(
        Pointwise::kMul, {digit, expand(constant(size, DType::kInt64), shape)}, DType::kInt64);
    numbers = pointwise(Pointwise::kAdd, {high, expand(numbers, shape)}, DType::kInt64);
  }
  if (numbers != table) numbers = reshape(stored(numbers), {product(numbers->shape)});
  return slice(numbers, 0, 0, 1, count);
}

}  // namespace restride::plan::graph
