#include "plan/schedule/staging.h"

#include <algorithm>

namespace restride::plan {

bool Staging::is_endangered(const Operand& source) const {
  return 0 <= source.buffer && source.buffer < std::ssize(endangered_) &&
         endangered_[source.buffer];
}

Operand Staging::compute_first(const Move& move, Place place) {
  const Dims shape = written_shape(move);
  Operand scratch = space_.take(place, shape, move.dst.dtype);
  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] != move.shape[d]) scratch.strides_bytes[d] = 0;
  }
  moves_.push_back({move.shape, scratch, move.sources, move.expr});
  return scratch;
}

Operand Staging::read_first(const Dims& shape, const Operand& source, Place place) {
  if (!is_endangered(source)) return source;
  const Move copy{shape, {.dtype = source.dtype, .strides_bytes = {}}, {source}, Expr()};
  const auto [entry, is_new] = copies_.try_emplace(value_key(copy));
  if (is_new) entry->second = compute_first(copy, place);
  return entry->second;
}

StagedPlan stage(const Plan& plan, const std::vector<bool>& endangered,
                 std::span<const Place> places) {
  ScratchSpace space(places.size());
  Staging staging(endangered, space);
  std::vector<Move> moves = plan.moves();
  for (Move& move : moves) {
    if (std::ranges::none_of(move.sources,
                             [&](const Operand& s) { return staging.is_endangered(s); })) {
      continue;
    }
    const Operand computed = staging.compute_first(move, places[move.dst.buffer]);
    move = {written_shape(move), move.dst, {computed}, Expr()};
  }
  return {staging.first_plan(), Plan(std::move(moves)), space.buffers()};
}

}  // namespace restride::plan
