// The ops that make new Traced values.

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/numbers/pointwise_traits.h"
#include "core/numbers/promotion.h"
#include "core/shape.h"
#include "ops/common.h"
#include "ops/traced_state.h"

namespace restride {
namespace {

DType dtype_of_number(const Argument& number) {
  if (number.is_bool) return DType::kBool;
  const auto& value = std::get<Scalar>(number.value).value;
  if (std::holds_alternative<double>(value)) return DType::kFloat32;
  return std::holds_alternative<std::complex<double>>(value) ? DType::kComplex64 : DType::kInt64;
}

Dims broadcast_shapes(std::string_view op, Dims a, Dims b) {
  Dims result = a.size() >= b.size() ? a : b;
  for (int back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const int64_t x = a[a.size() - back];
    const int64_t y = b[b.size() - back];
    RESTRIDE_CHECK(x == y || x == 1 || y == 1, "{}: shapes {} and {} do not broadcast", op,
                   to_string(a), to_string(b));
    result[result.size() - back] = x == 1 ? y : x;
  }
  return result;
}

/// Arithmetic takes a number at float32's precision; an op that picks or compares rounds it first.
plan::NodePtr number_for(Pointwise op, const Scalar& number, DType dtype) {
  const plan::NodePtr node = plan::graph::constant(number, dtype);
  const PointwiseTraits traits = traits_of(op);
  return traits.selects || traits.compares ? plan::graph::cast(node, dtype, /*rounds=*/true) : node;
}

/// A kernel cannot raise, but a number can be looked at beforehand.
void check_integer_number(Pointwise op, const Argument& last) {
  const auto* number = std::get_if<Scalar>(&last.value);
  const auto* value = number != nullptr ? std::get_if<int64_t>(&number->value) : nullptr;
  if (value == nullptr) return;
  const bool divides =
      op == Pointwise::kFmod || op == Pointwise::kRemainder || op == Pointwise::kFloorDivide;
  RESTRIDE_CHECK(!divides || *value != 0, "{}: an integer cannot be divided by 0", to_string(op));
  RESTRIDE_CHECK(op != Pointwise::kPow || *value >= 0,
                 "pow: the exponent is {}; that of an integer must be 0 or more", *value);
}

/// What goes before `x` along `dim`, or else after it.
plan::NodePtr border_of(const plan::NodePtr& x, int dim, int64_t amount, bool is_before,
                        PadMode mode) {
  const int64_t size = x->shape[dim];
  const int64_t most = mode == PadMode::kReflect ? size - 1 : size;
  RESTRIDE_CHECK(size > 0 && (amount <= most || mode == PadMode::kReplicate),
                 "pad: an amount is {}, but dimension {} of size {} has only {} elements to repeat",
                 amount, dim, size, std::max<int64_t>(most, 0));
  if (mode == PadMode::kReflect)
    return plan::graph::slice(x, dim, is_before ? amount : size - 2, -1, amount);
  if (mode == PadMode::kCircular)
    return plan::graph::slice(x, dim, is_before ? size - amount : 0, 1, amount);
  Dims shape = x->shape;
  shape[dim] = amount;
  return plan::graph::expand(plan::graph::slice(x, dim, is_before ? 0 : size - 1, 1, 1), shape);
}

std::vector<Traced> all_traced(std::string_view op, const std::vector<Argument>& arguments) {
  const std::shared_ptr<ops::Tracer> tracer = ops::tracer_of(op, arguments);
  std::vector<Traced> xs;
  xs.reserve(arguments.size());
  for (const Argument& argument : arguments) xs.push_back(ops::to_traced(op, tracer, argument));
  return xs;
}

Traced join(std::string_view op, const std::vector<Traced>& xs, int64_t dim) {
  const ops::Joined joined = ops::check_cat(op, xs, dim);
  std::vector<plan::NodePtr> nodes;
  for (const Traced& x : xs) {
    if (x.ndim() == joined.shape.size()) nodes.push_back(x.to(joined.dtype).state()->current());
  }
  return ops::make_traced(xs[0].state()->tracer, plan::graph::cat(std::move(nodes), joined.dim));
}

}  // namespace

std::shared_ptr<ops::Tracer> ops::tracer_of(std::string_view op,
                                            const std::vector<Argument>& arguments) {
  std::shared_ptr<ops::Tracer> tracer;
  for (const Argument& argument : arguments) {
    const auto* traced = std::get_if<Traced>(&argument.value);
    if (traced == nullptr) continue;
    RESTRIDE_CHECK(!tracer || tracer == traced->state()->tracer,
                   "{}: a traced value was kept from another call; it exists only inside its own",
                   op);
    tracer = traced->state()->tracer;
  }
  RESTRIDE_CHECK(tracer, "{}: no operand is a traced value; give at least one", op);
  return tracer;
}

Traced ops::to_traced(std::string_view op, const std::shared_ptr<ops::Tracer>& tracer,
                      const Argument& argument) {
  if (const auto* traced = std::get_if<Traced>(&argument.value)) return *traced;
  const auto* tensor = std::get_if<Tensor>(&argument.value);
  RESTRIDE_CHECK(tensor != nullptr, "{}: got a number; it needs a tensor", op);
  std::vector<Tensor>& captured = tracer->captured;
  const auto [begin, end] = tracer->captured_at.equal_range(tensor->data_ptr());
  auto found = std::find_if(begin, end, [&](const auto& entry) {
    const Tensor& other = captured[entry.second];
    return other.dtype() == tensor->dtype() && other.layout() == tensor->layout() &&
           other.device() == tensor->device();
  });
  if (found == end) {
    found = tracer->captured_at.emplace(tensor->data_ptr(), captured.size());
    captured.push_back(*tensor);
  }
  return ops::make_traced_input(tracer, tracer->num_inputs + found->second, *tensor).clone();
}

Traced ops::promoted(const Traced& x, DType dtype) {
  return make_traced(x.state()->tracer,
                     plan::graph::cast(x.state()->current(), dtype, /*rounds=*/false));
}

Traced traced::full(const Traced& like, const Dims& shape, const Scalar& value, DType dtype) {
  checked_numel("full", shape);
  const ElementBytes bytes = encode_fill_value("full", dtype, value);
  const plan::NodePtr number = plan::graph::constant(decode_element(dtype, bytes.data()), dtype);
  return ops::make_traced(like.state()->tracer, plan::graph::expand(number, shape));
}

Traced traced::arange(const Traced& like, int64_t count) {
  checked_numel("arange", {count});
  return ops::make_traced(like.state()->tracer, plan::graph::iota(count));
}

Traced traced::apply(Pointwise op, const std::vector<Argument>& operands) {
  const std::string_view name = to_string(op);
  const std::shared_ptr<ops::Tracer> tracer = ops::tracer_of(name, operands);
  std::vector<plan::NodePtr> nodes;
  std::vector<Promotable> types;
  Dims shape;
  for (const Argument& operand : operands) {
    if (std::holds_alternative<Scalar>(operand.value)) {
      nodes.emplace_back();
      types.push_back({dtype_of_number(operand), PromotionRank::kNumber});
      continue;
    }
    const plan::Node& node =
        *nodes.emplace_back(ops::to_traced(name, tracer, operand).state()->current());
    types.push_back(
        {node.dtype, node.shape.empty() ? PromotionRank::kNoDimensions : PromotionRank::kTensor});
    shape = broadcast_shapes(name, shape, node.shape);
  }
  const PointwiseTypes inferred = infer_types(op, types);
  if (!is_floating(inferred.common)) check_integer_number(op, operands.back());
  for (size_t i = 0; i < nodes.size(); ++i) {
    const DType dtype = op == Pointwise::kWhere && i == 0 ? DType::kBool : inferred.common;
    nodes[i] =
        plan::graph::expand(nodes[i] ? plan::graph::cast(nodes[i], dtype, /*rounds=*/false)
                                     : number_for(op, std::get<Scalar>(operands[i].value), dtype),
                            shape);
  }
  return ops::make_traced(tracer, plan::graph::pointwise(op, std::move(nodes), inferred.result));
}

Traced traced::cat(const std::vector<Argument>& xs, int64_t dim) {
  return join("cat", all_traced("cat", xs), dim);
}

Traced traced::stack(const std::vector<Argument>& xs, int64_t dim) {
  std::vector<Traced> layers = all_traced("stack", xs);
  const Dims shape = layers[0].shape();
  const int d = wrap_dim("stack", dim, shape.size() + 1);
  for (Traced& layer : layers) {
    RESTRIDE_CHECK(layer.shape() == shape,
                   "stack: input {} has shape {} and input 0 has {}; all need one shape",
                   &layer - layers.data(), to_string(layer.shape()), to_string(shape));
    layer = layer.unsqueeze(d);
  }
  return join("stack", layers, d);
}

Traced pad(const Traced& x, const std::vector<int64_t>& amounts, const Scalar& value) {
  const ops::Padded padded = ops::check_pad(x.shape(), amounts);
  const ElementBytes border = encode_fill_value("pad", x.dtype(), value);
  plan::NodePtr node = x.state()->current();
  for (int d = x.ndim() - 1; d >= 0; --d) {
    node = plan::graph::pad(node, d, padded.before[d],
                            padded.shape[d] - x.shape()[d] - padded.before[d], border);
  }
  return ops::make_traced(x.state()->tracer, std::move(node));
}

Traced pad(const Traced& x, const std::vector<int64_t>& amounts, PadMode mode) {
  const ops::Padded padded = ops::check_pad(x.shape(), amounts);
  plan::NodePtr node = x.state()->current();
  for (int d = x.ndim() - 1; d >= 0; --d) {
    const int64_t before = padded.before[d];
    const int64_t after = padded.shape[d] - x.shape()[d] - before;
    int64_t cropped = std::max<int64_t>(-before, 0);
    // As in PyTorch, what wraps around is what a negative amount has left.
    if (mode == PadMode::kCircular) {
      const int64_t left = x.shape()[d] - cropped + std::min<int64_t>(after, 0);
      node = plan::graph::slice(node, d, std::exchange(cropped, 0), 1, std::max<int64_t>(left, 0));
    }
    std::vector<plan::NodePtr> parts;
    if (before > 0) parts.push_back(border_of(node, d, before, true, mode));
    parts.push_back(node);
    if (after > 0) parts.push_back(border_of(node, d, after, false, mode));
    node =
        plan::graph::slice(plan::graph::cat(std::move(parts), d), d, cropped, 1, padded.shape[d]);
  }
  return ops::make_traced(x.state()->tracer, std::move(node));
}

Traced pixel_shuffle(const Traced& x, int64_t factor) {
  const int c = x.ndim() - 3;
  RESTRIDE_CHECK(
      c >= 0 && factor > 0 && factor < INT32_MAX && x.shape()[c] % (factor * factor) == 0,
      "pixel_shuffle: the factor is {} for shape {}; it must be positive, and its square divide "
      "the third dimension from the end",
      factor, to_string(x.shape()));
  Dims shape = x.shape();
  shape[c] /= factor * factor;
  Dims split = shape;
  split.insert(c + 1, factor);
  split.insert(c + 1, factor);
  Dims order;
  for (int d = 0; d <= c; ++d) order.push_back(d);
  for (const int d : {3, 1, 4, 2}) order.push_back(c + d);
  shape[c + 1] *= factor;
  shape[c + 2] *= factor;
  return x.reshape(split).permute(order).reshape(shape).clone();
}

Traced roll(const Traced& x, const Dims& shifts, const Dims& dims) {
  if (dims.empty() && shifts.size() == 1)
    return roll(x.reshape({-1}), shifts, {0}).reshape(x.shape());
  RESTRIDE_CHECK(shifts.size() == dims.size(),
                 "roll: got shifts {} for dimensions {}; give one each", to_string(shifts),
                 to_string(dims));
  plan::NodePtr node = x.state()->current();
  for (int i = 0; i < dims.size(); ++i) {
    const int d = wrap_dim("roll", dims[i], x.ndim());
    const int64_t size = x.shape()[d];
    const int64_t moved = size == 0 ? 0 : (shifts[i] % size + size) % size;
    node = plan::graph::cat({plan::graph::slice(node, d, size - moved, 1, moved),
                             plan::graph::slice(node, d, 0, 1, size - moved)},
                            d);
  }
  return ops::make_traced(x.state()->tracer, std::move(node));
}

Traced repeat(const Traced& x, const Dims& times) {
  RESTRIDE_CHECK(
      times.size() >= x.ndim() && std::ranges::none_of(times, [](int64_t n) { return n < 0; }),
      "repeat: got {} for shape {}; give a count of 0 or more for every dimension",
      to_string(times), to_string(x.shape()));
  Dims shape = x.shape();
  while (shape.size() < times.size()) shape.insert(0, 1);
  plan::NodePtr node = plan::graph::reshape(x.state()->current(), shape);
  for (int d = 0; d < times.size(); ++d) {
    if (times[d] == 1) continue;
    Dims copies = shape;
    copies.insert(d, 1);
    node = plan::graph::reshape(node, copies);
    copies[d] = times[d];
    checked_numel("repeat", copies);
    shape[d] *= times[d];
    node = plan::graph::reshape(plan::graph::expand(node, copies), shape);
  }
  return ops::make_traced(x.state()->tracer, std::move(node));
}

}  // namespace restride
