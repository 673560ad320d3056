#include "ops/common.h"

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/small_buffer.h"

namespace restride::ops {

void run_op(std::string_view op, runtime::PlanKey& key, std::span<const Tensor> outputs,
            std::span<const Tensor> inputs, const runtime::Crossing* crossing,
            FunctionRef<plan::Plan(plan::OpTensors)> planner) {
  SmallBuffer<const Tensor*> tensors(outputs.size() + inputs.size());
  size_t count = 0;
  for (const Tensor& output : outputs) tensors[count++] = &output;
  for (const Tensor& input : inputs) tensors[count++] = &input;
  for (const Tensor* tensor : tensors.span()) key.add(tensor->layout(), tensor->dtype());
  runtime::execute({op, {tensors.span(), outputs.size()}, crossing}, key, [&] {
    std::vector<plan::TensorSpec> specs;
    for (const Tensor* tensor : tensors.span())
      specs.push_back({&tensor->layout(), tensor->dtype()});
    return planner({std::span(specs).first(outputs.size()), std::span(specs).last(inputs.size())});
  });
}

Padded check_pad(Dims shape, const std::vector<int64_t>& amounts) {
  RESTRIDE_CHECK(amounts.size() % 2 == 0 && std::ssize(amounts) <= int64_t{2} * shape.size(),
                 "pad: got {} amounts for {} dimensions; give a (before, after) pair for each of "
                 "the last ones",
                 amounts.size(), shape.size());
  Dims before = Dims::filled(shape.size(), 0);
  for (size_t i = 0; i < amounts.size(); i += 2) {
    const int d = shape.size() - 1 - static_cast<int>(i / 2);
    const auto [low, high] = std::minmax(amounts[i], amounts[i + 1]);
    RESTRIDE_CHECK(-kMaxElements <= low && high <= kMaxElements,
                   "pad: amounts ({}, {}) are too large; sizes stay below 2^58", amounts[i],
                   amounts[i + 1]);
    RESTRIDE_CHECK(shape[d] + low + high >= 0,
                   "pad: amounts ({}, {}) crop more than the {} elements of dimension {}",
                   amounts[i], amounts[i + 1], shape[d], d);
    before[d] = amounts[i];
    shape[d] += low + high;
  }
  return {shape, before};
}

Dims joined_shape(std::string_view op, std::span<const Tensor> xs, int dim) {
  Dims shape = xs[0].shape();
  int64_t extent = 0;
  for (const Tensor& x : xs) {
    if (x.ndim() == shape.size()) shape[dim] = x.shape()[dim];
    RESTRIDE_CHECK(
        x.shape() == shape && x.dtype() == xs[0].dtype(),
        "{}: one tensor is {} {} and another {} {}; they may differ only in dimension {}", op,
        to_string(xs[0].dtype()), to_string(xs[0].shape()), to_string(x.dtype()),
        to_string(x.shape()), dim);
    extent = std::min(extent + shape[dim], kMaxElements + 1);
  }
  shape[dim] = extent;
  return shape;
}

void check_one_device_type(std::string_view op, std::span<const Tensor> xs) {
  RESTRIDE_CHECK(!xs.empty(), "{}: the list is empty; give at least one tensor", op);
  for (const Tensor& x : xs) {
    RESTRIDE_CHECK(x.device().type == xs[0].device().type,
                   "{}: input 0 is on {} and input {} on {}; all need one device type", op,
                   to_string(xs[0].device()), &x - xs.data(), to_string(x.device()));
  }
}

void check_reducible(std::string_view op, std::span<const Tensor> xs, Reduction reduction) {
  const Tensor& first = xs[0];
  check_reduction(op, reduction, first.dtype());
  for (const Tensor& x : xs) {
    RESTRIDE_CHECK(x.shape() == first.shape() && x.dtype() == first.dtype(),
                   "{}: input {} is {} {} and input 0 is {} {}; all must have one shape and dtype",
                   op, &x - xs.data(), to_string(x.dtype()), to_string(x.shape()),
                   to_string(first.dtype()), to_string(first.shape()));
  }
}

}  // namespace restride::ops
