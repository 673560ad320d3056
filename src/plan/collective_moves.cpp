#include "plan/collective_moves.h"

namespace restride {
namespace {

Operand output_at(RankTensors ranks, int rank, const Dims& start = {}) {
  return Operand::of(rank, ranks.outputs[rank].dtype, *ranks.outputs[rank].layout, start);
}

Operand input_at(RankTensors ranks, int rank, const Dims& start = {}) {
  return Operand::of(static_cast<int>(ranks.outputs.size()) + rank, ranks.inputs[rank].dtype,
                     *ranks.inputs[rank].layout, start);
}

/// The part of `shape` that goes to `rank`.
Box piece_for(int rank, int64_t ranks, const Dims& shape, std::optional<int> split_dim) {
  Box box = Box::whole(shape);
  if (split_dim) {
    const Interval piece = chunk(shape[*split_dim], ranks, rank);
    box.start[*split_dim] = piece.begin;
    box.shape[*split_dim] = piece.size();
  }
  return box;
}

}  // namespace

Plan plan_copy_each(RankTensors ranks) {
  std::vector<Move> moves;
  moves.reserve(ranks.outputs.size());
  for (int rank = 0; rank < std::ssize(ranks.outputs); ++rank) {
    moves.push_back({ranks.outputs[rank].layout->shape(),
                     output_at(ranks, rank),
                     {input_at(ranks, rank)},
                     Expr()});
  }
  return Plan(std::move(moves));
}

Plan plan_reduce_among(RankTensors ranks, std::optional<int> split_dim, const Expr& expr) {
  const int64_t count = std::ssize(ranks.outputs);
  std::vector<Move> moves;
  for (int rank = 0; rank < count; ++rank) {
    const Box piece = piece_for(rank, count, ranks.inputs[0].layout->shape(), split_dim);
    Move& move = moves.emplace_back(Move{piece.shape, output_at(ranks, rank), {}, expr});
    for (int from = 0; from < count; ++from) {
      move.sources.push_back(input_at(ranks, from, piece.start));
    }
  }
  return Plan(std::move(moves));
}

Plan plan_exchange(RankTensors ranks, std::optional<int> split_dim, int concat_dim) {
  const int64_t count = std::ssize(ranks.outputs);
  std::vector<Move> moves;
  for (int rank = 0; rank < count; ++rank) {
    Dims start = Dims::filled(ranks.outputs[rank].layout->ndim(), 0);
    for (int from = 0; from < count; ++from) {
      const Box piece = piece_for(rank, count, ranks.inputs[from].layout->shape(), split_dim);
      moves.push_back({piece.shape,
                       output_at(ranks, rank, start),
                       {input_at(ranks, from, piece.start)},
                       Expr()});
      start[concat_dim] += piece.shape[concat_dim];
    }
  }
  return Plan(std::move(moves));
}

}  // namespace restride
