// Traced values as views, and writing through them.

#include "core/check.h"
#include "core/shape.h"
#include "ops/traced_state.h"

namespace restride {
namespace {

using State = Traced::State;

Traced view_of(const Traced& x, const Layout& layout, decltype(State::derive) derive,
               decltype(State::replace) replace) {
  State& whole = *x.state();
  RESTRIDE_CHECK(whole.views_deep < plan::graph::kMaxDepth,
                 "fuse: a value is more than {} views from its source; split the function",
                 plan::graph::kMaxDepth);
  plan::NodePtr node = derive(whole.current());
  return Traced(std::make_shared<State>(
      State{whole.tracer, layout, whole.dtype, whole.input, std::move(node), x.state(), whole.node,
            std::move(derive), std::move(replace), whole.views_deep + 1}));
}

Traced reshaped_view(const Traced& x, const Layout& layout) {
  return view_of(
      x, layout,
      [shape = layout.shape()](const plan::NodePtr& whole) {
        return plan::graph::reshape(whole, shape);
      },
      [](const plan::NodePtr& whole, const plan::NodePtr& part) {
        return plan::graph::reshape(part, whole->shape);
      });
}

/// `whole` with `part` at every `step`th index of `dim` from `start`.
plan::NodePtr with_slice(const plan::NodePtr& whole, int dim, int64_t start, int64_t step,
                         plan::NodePtr part) {
  const int64_t count = part->shape[dim];
  if (count == 0) return whole;
  if (step < 0) {
    start += (count - 1) * step;
    step = -step;
    part = plan::graph::slice(part, dim, count - 1, -1, count);
  }
  const int64_t end = start + (count - 1) * step + 1;
  if (step > 1 && count > 1) {
    // As rows of `step`, whose first column is replaced; the last element has no row to itself.
    const int64_t span = (count - 1) * step;
    const plan::NodePtr old = plan::graph::slice(whole, dim, start, 1, span);
    Dims rows = old->shape;
    rows[dim] = step;
    rows.insert(dim, count - 1);
    const plan::NodePtr rest =
        plan::graph::slice(plan::graph::reshape(old, rows), dim + 1, 1, 1, step - 1);
    rows[dim + 1] = 1;
    const plan::NodePtr column =
        plan::graph::reshape(plan::graph::slice(part, dim, 0, 1, count - 1), rows);
    part = plan::graph::cat(
        {plan::graph::reshape(plan::graph::cat({column, rest}, dim + 1), old->shape),
         plan::graph::slice(part, dim, count - 1, 1, 1)},
        dim);
  }
  return plan::graph::cat({plan::graph::slice(whole, dim, 0, 1, start), part,
                           plan::graph::slice(whole, dim, end, 1, whole->shape[dim] - end)},
                          dim);
}

}  // namespace

const plan::NodePtr& State::current() {
  for (const int written : tracer->written) {
    if (!viewed && input >= 0 && input != written) tracer->used_after_write.emplace(written, input);
  }
  if (viewed && viewed->current() != viewed_node) {
    node = derive(viewed->node);
    viewed_node = viewed->node;
  }
  return node;
}

Traced ops::make_traced_input(const std::shared_ptr<ops::Tracer>& tracer, int buffer,
                              const Tensor& tensor) {
  const Layout layout(tensor.shape(), tensor.strides());
  return Traced(std::make_shared<State>(State{tracer, layout, tensor.dtype(), buffer,
                                              plan::graph::input(buffer, layout, tensor.dtype())}));
}

Traced ops::make_traced(const std::shared_ptr<ops::Tracer>& tracer, plan::NodePtr node) {
  return Traced(std::make_shared<State>(
      State{tracer, Layout::contiguous(node->shape), node->dtype, -1, std::move(node)}));
}

const Dims& Traced::shape() const { return state_->layout.shape(); }
DType Traced::dtype() const { return state_->dtype; }
Device Traced::device() const { return state_->tracer->device; }

Traced Traced::slice(int64_t dim, std::optional<int64_t> start, std::optional<int64_t> stop,
                     int64_t step) const {
  const Layout layout = state_->layout.slice(dim, start, stop, step);
  const int d = wrap_dim("slice", dim, ndim());
  const Layout indices = Layout::contiguous({shape()[d]}).slice(0, start, stop, step);
  const int64_t first = indices.offset();
  const int64_t stride = indices.strides()[0];
  const int64_t count = indices.numel();
  return view_of(
      *this, layout,
      [=](const plan::NodePtr& whole) {
        return plan::graph::slice(whole, d, first, stride, count);
      },
      [=](const plan::NodePtr& whole, const plan::NodePtr& part) {
        return with_slice(whole, d, first, stride, part);
      });
}

Traced Traced::select(int64_t dim, int64_t index) const {
  const Layout layout = state_->layout.select(dim, index);
  return reshaped_view(slice(dim, index, index == -1 ? std::nullopt : std::optional(index + 1)),
                       layout);
}

Traced Traced::unsqueeze(int64_t dim) const {
  return reshaped_view(*this, state_->layout.unsqueeze(dim));
}

Traced Traced::permute(const Dims& dims) const {
  const Layout layout = state_->layout.permute(dims);
  Dims order = dims;
  Dims inverse = dims;
  for (int d = 0; d < ndim(); ++d) {
    order[d] = wrap_dim("permute", dims[d], ndim());
    inverse[static_cast<int>(order[d])] = d;
  }
  return view_of(
      *this, layout, [=](const plan::NodePtr& whole) { return plan::graph::permute(whole, order); },
      [=](const plan::NodePtr&, const plan::NodePtr& part) {
        return plan::graph::permute(part, inverse);
      });
}

Traced Traced::transpose(int64_t dim0, int64_t dim1) const {
  Dims order;
  for (int d = 0; d < ndim(); ++d) order.push_back(d);
  std::swap(order[wrap_dim("transpose", dim0, ndim())], order[wrap_dim("transpose", dim1, ndim())]);
  return permute(order);
}

Traced Traced::expand(const Dims& shape) const {
  const Layout layout = state_->layout.expand(shape);
  if (layout.numel() == state_->layout.numel()) return reshaped_view(*this, layout);
  return view_of(
      *this, layout,
      [to = layout.shape()](const plan::NodePtr& whole) { return plan::graph::expand(whole, to); },
      {});
}

Traced Traced::reshape(const Dims& shape) const {
  if (const std::optional<Layout> layout = state_->layout.reshape(shape)) {
    return reshaped_view(*this, *layout);
  }
  return clone().reshape(shape);
}

Traced Traced::flip(const Dims& dims) const {
  state_->layout.flip(dims);  // refuses bad dimensions
  Traced result = *this;
  for (const int64_t dim : dims) result = result.slice(dim, std::nullopt, std::nullopt, -1);
  return result.clone();
}

Traced Traced::clone() const { return ops::make_traced(state_->tracer, state_->current()); }

Traced Traced::to(DType dtype) const {
  if (dtype == state_->dtype) return *this;
  return ops::make_traced(state_->tracer,
                          plan::graph::cast(state_->current(), dtype, /*rounds=*/true));
}

const Traced& Traced::copy_(const Argument& src) const {
  plan::NodePtr value;
  if (const auto* number = std::get_if<Scalar>(&src.value)) {
    const ElementBytes bytes = encode_fill_value("fill", dtype(), *number);
    value = plan::graph::constant(decode_element(dtype(), bytes.data()), dtype());
  } else {
    const Traced source = ops::to_traced("copy", ops::tracer_of("copy", {*this, src}), src);
    check_copy_shapes(shape(), source.shape());
    value = source.to(dtype()).state()->current();
  }
  value = plan::graph::expand(value, shape());
  State* target = state_.get();
  for (; target->viewed; target = target->viewed.get()) {
    RESTRIDE_CHECK(target->replace,
                   "copy: the destination is a view of an expanded tensor, so it overlaps itself; "
                   "clone it first");
    value = target->replace(target->viewed->current(), value);
  }
  target->node = std::move(value);
  if (target->input >= 0) target->tracer->written.insert(target->input);
  return *this;
}

}  // namespace restride
