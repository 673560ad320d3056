#include "plan/move/plan.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace restride::plan {

Plan::Plan(std::vector<Move> moves, std::optional<Context> context)
    : moves_(std::move(moves)), context_(context) {
  std::erase_if(moves_, [](const Move& move) { return product(move.shape) == 0; });
  for (Move& move : moves_) {
    canonicalize(move);
    bytes_written_ += product(written_shape(move)) * itemsize(move.dst.dtype);
  }
}

int64_t Plan::size_bytes() const {
  size_t bytes = sizeof(Plan) + moves_.capacity() * sizeof(Move);
  for (const Move& move : moves_) {
    bytes += move.sources.capacity() * sizeof(Operand);
    if (move.expr.formula) bytes += move.expr.formula->capacity() * sizeof(Instruction);
  }
  return static_cast<int64_t>(bytes);
}

std::string to_string(const Plan& plan) {
  std::string text;
  for (const Move& move : plan.moves()) text += to_string(move) + "\n";
  return text;
}

}  // namespace restride::plan
