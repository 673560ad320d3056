// Traced values as views, and writing through them.

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/shape.h"
#include "ops/traced_state.h"
#include "plan/fusion/strided_views.h"
#include "plan/move/overlap.h"

namespace restride {
namespace {

using State = Traced::State;

Traced view_of(const Traced& x, const Layout& layout, decltype(State::derive) derive,
               decltype(State::replace) replace) {
  State& whole = *x.state();
  RESTRIDE_CHECK(whole.views_deep < plan::graph::kMaxDepth,
                 "fuse: a value is more than {} views from its source; split the function",
                 plan::graph::kMaxDepth);
  const plan::NodePtr node = derive(whole.current());
  return Traced(std::make_shared<State>(State{whole.tracer, layout, node->dtype, whole.input, node,
                                              x.state(), whole.node, std::move(derive),
                                              std::move(replace), whole.views_deep + 1}));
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

plan::NodePtr part_of(Pointwise op, const plan::NodePtr& z) {
  return plan::graph::pointwise(op, {z}, real_dtype(z->dtype));
}

plan::NodePtr real_of(const plan::NodePtr& z) {
  return plan::graph::cast(z, real_dtype(z->dtype), /*rounds=*/false);
}

plan::NodePtr complex_from(const plan::NodePtr& real, const plan::NodePtr& imag) {
  return plan::graph::pointwise(
      Pointwise::kComplexOf, {real, imag},
      real->dtype == DType::kFloat64 ? DType::kComplex128 : DType::kComplex64);
}

plan::NodePtr as_pairs(const plan::NodePtr& z) {
  Dims shape = z->shape;
  shape.push_back(1);
  const plan::NodePtr column = plan::graph::reshape(z, shape);
  return plan::graph::cat({real_of(column), part_of(Pointwise::kImag, column)}, shape.size() - 1);
}

plan::NodePtr from_pairs(const plan::NodePtr& pairs) {
  Dims shape = pairs->shape;
  shape.pop_back();
  const auto part = [&](int64_t index) {
    return plan::graph::reshape(plan::graph::slice(pairs, shape.size(), index, 1, 1), shape);
  };
  return complex_from(part(0), part(1));
}

plan::NodePtr negated(const plan::NodePtr& x) {
  return plan::graph::pointwise(Pointwise::kNeg, {x}, x->dtype);
}

plan::NodePtr conjugated(const plan::NodePtr& z) {
  return complex_from(real_of(z), negated(part_of(Pointwise::kImag, z)));
}

/// A view with other values or another dtype. Each of the two functions undoes the other.
Traced converted_view(const Traced& x, const Layout& layout,
                      plan::NodePtr (*there)(const plan::NodePtr&),
                      plan::NodePtr (*back)(const plan::NodePtr&)) {
  return view_of(x, layout, there,
                 [back](const plan::NodePtr&, const plan::NodePtr& part) { return back(part); });
}

}  // namespace

const plan::NodePtr& State::current() {
  if (!viewed && input >= 0) tracer->uses[input].last_use = tracer->num_writes;
  if (viewed && viewed->current() != viewed_node) {
    node = derive(viewed->node);
    viewed_node = viewed->node;
  }
  return node;
}

Traced ops::make_traced_input(const std::shared_ptr<ops::Tracer>& tracer, int buffer,
                              const Tensor& tensor) {
  const Layout layout(tensor.shape(), tensor.strides());
  if (std::ssize(tracer->uses) <= buffer) tracer->uses.resize(buffer + 1);
  return Traced(std::make_shared<State>(State{tracer, layout, tensor.dtype(), buffer,
                                              plan::graph::input(buffer, layout, tensor.dtype())}));
}

Traced ops::make_traced(const std::shared_ptr<ops::Tracer>& tracer, plan::NodePtr node) {
  return Traced(std::make_shared<State>(
      State{tracer, Layout::contiguous(node->shape), node->dtype, -1, std::move(node)}));
}

const Dims& Traced::shape() const { return state_->layout.shape(); }
const Dims& Traced::strides() const { return state_->layout.strides(); }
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
        return plan::with_slice(whole, d, first, stride, part);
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

Traced Traced::view(const Dims& shape) const {
  const std::optional<Layout> layout = state_->layout.reshape(shape);
  if (!layout) {
    fail("view: shape {} with strides {} cannot be viewed as {}; use reshape, which copies",
         to_string(this->shape()), to_string(strides()), to_string(shape));
  }
  return reshaped_view(*this, *layout);
}

Traced Traced::as_strided(const Dims& shape, const Dims& strides, int64_t offset) const {
  const auto view =
      std::make_shared<const plan::StridedView>(state_->layout, Layout(shape, strides, offset));
  return view_of(
      *this, {shape, strides, state_->layout.offset() + offset},
      [view](const plan::NodePtr& whole) { return view->read(whole); },
      [view](const plan::NodePtr& whole, const plan::NodePtr& part) {
        return view->write(whole, part);
      });
}

Traced view_as_real(const Traced& x) {
  return converted_view(x, layout_as_real(x.state()->layout, x.dtype()), as_pairs, from_pairs);
}

Traced view_as_complex(const Traced& x) {
  Dims shape = x.shape();
  Dims strides = x.strides();
  RESTRIDE_CHECK(traits_of(x.dtype()).kind == NumberKind::kFloat && x.ndim() > 0 &&
                     shape.back() == 2 && (strides.back() == 1 || product(shape) == 0),
                 "view_as_complex: the tensor is {} {} with strides {}; it must be float32 or "
                 "float64, with a last dimension of size 2 and stride 1",
                 to_string(x.dtype()), to_string(shape), to_string(strides));
  shape.pop_back();
  strides.pop_back();
  const int64_t offset = x.state()->layout.offset();
  int64_t bits = offset;
  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] > 1) bits |= strides[d];
    strides[d] /= 2;
  }
  RESTRIDE_CHECK(bits % 2 == 0,
                 "view_as_complex: the strides are {}, and the offset {}; all but the last stride "
                 "must be even",
                 to_string(x.strides()), offset);
  return converted_view(x, {shape, strides, offset / 2}, from_pairs, as_pairs);
}

Traced ops::lazy_view(const Traced& x, bool conjugates) {
  const auto convert = conjugates ? conjugated : negated;
  return converted_view(x, x.state()->layout, convert, convert);
}

Traced Traced::flip(const Dims& dims) const {
  state_->layout.flip(dims);  // refuses bad dimensions
  Traced result = *this;
  for (const int64_t dim : dims) result = result.slice(dim, std::nullopt, std::nullopt, -1);
  return result;
}

Traced Traced::clone() const { return ops::make_traced(state_->tracer, state_->current()); }

Traced ops::assume_strides(const Traced& x, const Dims& strides) {
  Traced result = x.clone();
  result.state()->layout = Layout(x.shape(), strides);
  return result;
}

Traced Traced::with_strides(const Dims& strides) const {
  Traced result = ops::assume_strides(*this, strides);
  RESTRIDE_CHECK(plan::self_overlap(result.state_->layout) == plan::Overlap::kNo &&
                     std::ranges::none_of(strides, [](int64_t stride) { return stride < 0; }),
                 "with_strides: shape {} with strides {} overlaps itself or runs backward; each "
                 "element needs an address of its own",
                 to_string(shape()), to_string(strides));
  result.state_->keeps_layout = true;
  return result;
}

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
  if (target->input >= 0) {
    int64_t& first = target->tracer->uses[target->input].first_write;
    first = std::min(first, ++target->tracer->num_writes);
  }
  return *this;
}

}  // namespace restride
