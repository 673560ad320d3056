#include "plan/plan.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace restride {

Plan::Plan(std::vector<Move> moves) : moves_(std::move(moves)) {
  std::erase_if(moves_, [](const Move& move) { return product(move.shape) == 0; });
  for (Move& move : moves_) {
    canonicalize(move);
    bytes_written_ += product(move.shape) * itemsize(move.dst.dtype);
  }
}

int64_t Plan::size_bytes() const {
  size_t bytes = sizeof(Plan) + moves_.capacity() * sizeof(Move);
  for (const Move& move : moves_) bytes += move.sources.capacity() * sizeof(Operand);
  return static_cast<int64_t>(bytes);
}

std::string to_string(const Plan& plan) {
  std::string text;
  for (const Move& move : plan.moves()) text += to_string(move) + "\n";
  return text;
}

StagedPlan stage(const Plan& plan, const std::vector<bool>& endangered) {
  const auto scratch_buffer = static_cast<int>(endangered.size());
  std::vector<Move> to_scratch;
  std::vector<Move> to_outputs;
  int64_t scratch_bytes = 0;
  for (const Move& move : plan.moves()) {
    if (std::ranges::none_of(move.sources,
                             [&](const Operand& s) { return endangered[s.buffer]; })) {
      to_outputs.push_back(move);
      continue;
    }
    Operand scratch = Operand::of(scratch_buffer, move.dst.dtype, Layout::contiguous(move.shape));
    scratch.offset_bytes = scratch_bytes;
    scratch_bytes += round_up(product(move.shape) * itemsize(scratch.dtype), 64);
    to_scratch.push_back({move.shape, scratch, move.sources, move.expr});
    to_outputs.push_back({move.shape, move.dst, {scratch}, Expr()});
  }
  return {Plan(std::move(to_scratch)), Plan(std::move(to_outputs)), scratch_bytes};
}

}  // namespace restride
