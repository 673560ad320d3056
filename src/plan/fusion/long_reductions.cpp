#include "plan/fusion/long_reductions.h"

#include <algorithm>

#include "plan/fusion/piece_lowering.h"

namespace restride::plan {
namespace {

/// The terms of a partial result, or 0 for none.
int64_t terms_of_a_part(int64_t results, int64_t terms, bool is_columnar) {
  constexpr int64_t kMany = int64_t{1} << 18;
  // With 64 rows to a part, the partial results are a few percent of the traffic. A column is
  // added in order, so a long part would lose accuracy.
  const int64_t part = is_columnar ? std::clamp<int64_t>(32768 / results, 64, 256) : 8192;
  const bool are_few = results < (is_columnar ? kMany : 256);
  return terms > (are_few ? 4 * part : kMany) ? part : 0;
}

/// The next size that cuts none of the move's loops, which may be a permuted view's dimensions.
int64_t in_whole_loops(int64_t part, const Dims& loops, int reduced_dims) {
  int64_t whole = 1;
  int k = loops.size() - 1;
  for (; k > loops.size() - reduced_dims && whole * loops[k] <= part; --k) whole *= loops[k];
  const int64_t least = ceil_div(part, whole);
  for (int64_t count = least; count <= 2 * least; ++count) {
    if (loops[k] % count == 0) return whole * count;
  }
  return whole * least;
}

}  // namespace

NodePtr in_two_steps(const Node& reduction, Move move) {
  const int64_t terms = terms_of(reduction);
  const NodePtr& x = reduction.operands[0];
  const bool is_partial = reduction.is_step && x->kind != Node::Kind::kStored;
  if (move.expr.reduced_dims == 0 || is_partial) return nullptr;
  // Not the piece's, so that all pieces of a reduction are treated alike.
  const int64_t results = product(reduction.shape);
  const Dims loops = move.shape;
  const int reduced_dims = move.expr.reduced_dims;
  canonicalize(move);
  const int64_t part = terms_of_a_part(results, terms, reduces_columns(move));
  if (part == 0) return nullptr;

  // A part has the inner reduced dimensions, and `size` indices of `dim`.
  int first = reduction.order.size();
  int dim = 0;
  int64_t size = in_whole_loops(part, loops, reduced_dims);
  while (true) {
    dim = static_cast<int>(reduction.order[--first]);
    if (x->shape[dim] >= size) break;
    size = ceil_div(size, x->shape[dim]);
  }
  if (x->shape[dim] < 2 * size) size = x->shape[dim];
  const auto parts_of = [&](int64_t start, int64_t count, int64_t each) {
    Dims shape = x->shape;
    shape[dim] = each;
    shape.insert(dim, count);
    Dims dims;
    for (int i = first; i < reduction.order.size(); ++i) dims.push_back(reduction.order[i] + 1);
    const NodePtr parts =
        graph::reduce(graph::reshape(graph::slice(x, dim, start, 1, count * each), shape),
                      reduction.op, dims, /*is_step=*/true);
    shape = parts->shape;
    shape.erase(dim + 1);
    return graph::reshape(parts, shape);
  };
  const int64_t rest = x->shape[dim] % size;
  std::vector<NodePtr> parts = {parts_of(0, x->shape[dim] / size, size)};
  if (rest > 0) parts.push_back(parts_of(x->shape[dim] - rest, 1, rest));
  return graph::reduce(graph::stored(graph::cat(std::move(parts), dim)), reduction.op,
                       reduction.order, /*is_step=*/true);
}

}  // namespace restride::plan
