#include "plan/move/tensor_moves.h"

namespace restride::plan {
namespace {

Operand output_at(TensorSpec dst, const Dims& start = {}) {
  return Operand::of(0, dst.dtype, *dst.layout, start);
}

}  // namespace

Plan plan_fill(TensorSpec dst, const ElementBytes& value) {
  return Plan({{dst.layout->shape(), output_at(dst), {}, Expr::fill(value)}});
}

Plan plan_elementwise(TensorSpec dst, std::span<const TensorSpec> sources, const Expr& expr) {
  Move move{dst.layout->shape(), output_at(dst), {}, expr};
  int buffer = 1;
  for (const TensorSpec& source : sources) {
    move.sources.push_back(Operand::of(buffer++, source.dtype, source.layout->expand(move.shape)));
  }
  return Plan({std::move(move)});
}

Plan plan_pad(TensorSpec dst, TensorSpec src, const Dims& before, const ElementBytes& value) {
  const Dims& shape = dst.layout->shape();
  std::vector<Move> moves;
  // Peel the borders off one dimension at a time; what is left is the copy.
  Box inside = Box::whole(shape);
  Dims src_start = inside.start;
  for (int d = 0; d < shape.size(); ++d) {
    const Interval kept =
        restride::intersect({0, shape[d]}, {before[d], before[d] + src.layout->shape()[d]});
    if (kept.empty()) return plan_fill(dst, value);
    for (const Interval side : {Interval{0, kept.begin}, Interval{kept.end, shape[d]}}) {
      Box border = inside;
      border.start[d] = side.begin;
      border.shape[d] = side.size();
      moves.push_back({border.shape, output_at(dst, border.start), {}, Expr::fill(value)});
    }
    inside.start[d] = kept.begin;
    inside.shape[d] = kept.size();
    src_start[d] = kept.begin - before[d];
  }
  moves.push_back({inside.shape,
                   output_at(dst, inside.start),
                   {Operand::of(1, src.dtype, *src.layout, src_start)},
                   Expr()});
  return Plan(std::move(moves));
}

Plan plan_cat(TensorSpec dst, std::span<const TensorSpec> sources, int dim) {
  std::vector<Move> moves;
  Dims start = Dims::filled(dst.layout->ndim(), 0);
  int buffer = 0;
  for (const TensorSpec& source : sources) {
    ++buffer;
    if (source.layout->numel() == 0) continue;
    moves.push_back({source.layout->shape(),
                     output_at(dst, start),
                     {Operand::of(buffer, source.dtype, *source.layout)},
                     Expr()});
    start[dim] += source.layout->shape()[dim];
  }
  return Plan(std::move(moves));
}

Plan plan_copy_each(OpTensors tensors) {
  const int count = static_cast<int>(tensors.outputs.size());
  std::vector<Move> moves;
  moves.reserve(count);
  for (int i = 0; i < count; ++i) {
    const TensorSpec& to = tensors.outputs[i];
    const TensorSpec& from = tensors.inputs[i];
    moves.push_back({to.layout->shape(),
                     Operand::of(i, to.dtype, *to.layout),
                     {Operand::of(count + i, from.dtype, *from.layout)},
                     Expr()});
  }
  return Plan(std::move(moves));
}

}  // namespace restride::plan
