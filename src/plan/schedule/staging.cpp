#include "plan/schedule/staging.h"

#include <algorithm>

namespace restride::plan {

bool Staging::is_endangered(const Operand& source) const {
  return 0 <= source.buffer && source.buffer < std::ssize(endangered_) &&
         endangered_[source.buffer];
}

Operand Staging::compute_first(const Move& move, Place place) {
  const Operand scratch = space_.take(place, move.shape, move.dst.dtype);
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
    if (std::ranges::any_of(move.sources,
                            [&](const Operand& s) { return staging.is_endangered(s); })) {
      move = {move.shape, move.dst, {staging.compute_first(move, places[move.dst.buffer])}, Expr()};
    }
  }
  return {staging.first_plan(), Plan(std::move(moves)), space.buffers()};
}

}  // namespace restride::plan
