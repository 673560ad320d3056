#include "checkpoint/quantized/block_moves.h"

#include <bit>

#include "checkpoint/quantized/computed.h"
#include "runtime/device/runtime.h"
#include "runtime/exec/executor.h"

namespace restride::checkpoint {
namespace {

/// `count` blocks of `size` from `first` on, as two dimensions.
Tensor in_blocks(const Tensor& tensor, int dim, int64_t first, int64_t count, int64_t size) {
  const Layout part = tensor.layout().slice(dim, first, first + count * size);
  Dims shape = part.shape();
  Dims strides = part.strides();
  shape[dim] = size;
  shape.insert(dim, count);
  strides.insert(dim, strides[dim] * size);
  return {tensor.storage(), Layout(shape, strides, part.offset()), tensor.dtype()};
}

/// From the last dimension to the first, so that those still to come keep their numbers.
void visit_runs(int dim, const Box& box, const Dims& block, const BlockViews& views,
                FunctionRef<void(const BlockViews&)> visit) {
  if (dim < 0) return visit(views);
  const int64_t start = box.start[dim];
  const int64_t end = start + box.shape[dim];
  const int64_t side = block[dim];
  for (int64_t at = start; at < end;) {
    const int64_t size = std::min(side - at % side, end - at);
    const int64_t count = size == side ? (end - at) / side : 1;
    BlockViews part;
    for (const Tensor& fine : views.fine) {
      part.fine.push_back(in_blocks(fine, dim, at - start, count, size));
    }
    for (const Tensor& coarse : views.coarse) {
      part.coarse.push_back(in_blocks(coarse, dim, at / side - start / side, count, 1));
    }
    visit_runs(dim - 1, box, block, part, visit);
    at += count * size;
  }
}

}  // namespace

int FloatFormula::fp8_factor(int most) {
  const int bounded = apply(Pointwise::kMaximum, most, number(kLeastMagnitude));
  const int factor =
      apply(Pointwise::kMul, apply(Pointwise::kDiv, number(1), bounded), number(kLargestCode));
  return if_zero(most, number(1), factor);
}

void run_formula(const plan::Formula& formula, const Dims& shape, std::span<const Tensor> tensors,
                 int reduced_dims) {
  runtime::PlanKey& key = runtime::PlanKey::begin(runtime::PlanKind::kQuantized);
  key.add(shape).add(reduced_dims).add(std::ssize(formula));
  for (const plan::Instruction& step : formula) {
    key.add(Dims{static_cast<int64_t>(step.kind), static_cast<int64_t>(step.op),
                 static_cast<int64_t>(step.dtype), step.args[0], step.args[1], step.args[2],
                 std::bit_cast<std::array<int64_t, 2>>(step.value)[0]});
  }
  for (const Tensor& tensor : tensors) key.add(tensor.layout(), tensor.dtype());
  const std::vector<const Tensor*> pointers = runtime::pointers_to(tensors);
  runtime::execute({"reshard", {pointers}}, key, [&] {
    const auto operand = [&](int i) {
      return plan::Operand::of(i, tensors[i].dtype(), tensors[i].layout().expand(shape));
    };
    plan::Move move{shape, operand(0), {}, plan::Expr::compute(formula, reduced_dims)};
    for (int i = 1; i < std::ssize(tensors); ++i) move.sources.push_back(operand(i));
    return plan::Plan({std::move(move)});
  });
}

void for_each_block_run(const Box& box, const Dims& block, const BlockViews& views,
                        FunctionRef<void(const BlockViews&)> visit) {
  visit_runs(box.shape.size() - 1, box, block, views, visit);
}

const runtime::WeightKernels* row_kernels_for(const Tensor& values, int64_t width) {
  const bool fits = values.device() == Device() && values.dtype() != DType::kFloat64 &&
                    width % runtime::WeightRow::kStep == 0;
  return fits ? runtime::Runtime::cpu().backend().weight_kernels() : nullptr;
}

Tensor reinterpreted(const Tensor& tensor, DType dtype, const Dims& shape) {
  return {tensor.storage(), Layout::contiguous(shape), dtype};
}

}  // namespace restride::checkpoint
