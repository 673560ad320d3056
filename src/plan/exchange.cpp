#include "plan/exchange.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/dtype_traits.h"

namespace restride {
namespace {

Operand source_at(const Team& team, int rank, const Operand& own) {
  return rank == team.own ? own : Operand{stream_from(rank), own.dtype, 0, {}};
}

Move reduction_of(const Team& team, const Operand& own, const Parcel& output, const Expr& expr) {
  Move move{output.shape, output.at, {}, expr};
  for (const int rank : team.ranks) move.sources.push_back(source_at(team, rank, own));
  return move;
}

void add_copies(const Team& team, const Operand& own, std::span<const Parcel> outputs,
                bool is_in_place, Phase& phase) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (team.ranks[i] == team.own && is_in_place) continue;
    phase.moves.push_back(
        {outputs[i].shape, outputs[i].at, {source_at(team, team.ranks[i], own)}, Expr()});
  }
}

Phase sending_to_each(const Team& team, std::span<const Parcel> inputs) {
  Phase phase;
  for (int i = 0; i < team.size(); ++i) {
    if (team.ranks[i] != team.own) phase.sends.push_back({team.ranks[i], inputs[i]});
  }
  return phase;
}

Phase sharing_with(const Team& team, std::span<const int> readers, const Parcel& input) {
  Phase phase{.is_shared = true, .readers = {readers.begin(), readers.end()}};
  std::erase(phase.readers, team.own);
  if (!phase.readers.empty()) phase.sends.push_back({team.own, input});
  return phase;
}

/// The phases that reduce `input` in pieces, do what `finish` says with this rank's, and gather.
template <class Finish>
Exchange in_pieces(const Team& team, const Parcel& input, const Parcel& output, const Expr& expr,
                   const Finish& finish) {
  const int dim = dim_for_pieces(input.shape, team.size());
  const std::vector<Parcel> outputs = cut_parcel(output, dim, team.size());
  const Parcel& own = outputs[team.position()];
  Exchange phases = finish(own);
  phases.insert(phases.begin(),
                reduce_scatter_phase(team, cut_parcel(input, dim, team.size()), own, expr));
  phases.push_back(gather_phase(team, team.ranks, own, outputs, /*is_in_place=*/true));
  return phases;
}

Exchange all_reduce_among(const Team& team, const Parcel& input, const Parcel& output,
                          const Expr& expr, bool is_in_place) {
  if (reduces_in_pieces(team.size(), product(input.shape) * itemsize(input.at.dtype))) {
    return in_pieces(team, input, output, expr, [](const Parcel&) { return Exchange(); });
  }
  Phase phase = reduce_phase(team, team.ranks, input, &output, expr);
  phase.is_in_place = is_in_place;
  return {std::move(phase)};
}

}  // namespace

Parcel Parcel::slice(int dim, Interval range) const {
  Parcel part = *this;
  part.shape[dim] = range.size();
  part.at.offset_bytes += range.begin * at.strides_bytes[dim];
  return part;
}

Team Team::whole(int size, int own) {
  Team team{std::vector<int>(size), own};
  std::iota(team.ranks.begin(), team.ranks.end(), 0);
  return team;
}

int Team::position() const {
  return static_cast<int>(std::ranges::find(ranks, own) - ranks.begin());
}

Phase exchange_phase(const Team& team, std::span<const Parcel> inputs,
                     std::span<const Parcel> outputs, bool is_in_place) {
  Phase phase = sending_to_each(team, inputs);
  add_copies(team, inputs[team.position()].at, outputs, is_in_place, phase);
  phase.is_in_place = is_in_place;
  return phase;
}

Phase gather_phase(const Team& team, std::span<const int> readers, const Parcel& input,
                   std::span<const Parcel> outputs, bool is_in_place) {
  Phase phase = sharing_with(team, readers, input);
  add_copies(team, input.at, outputs, is_in_place, phase);
  return phase;
}

Phase reduce_scatter_phase(const Team& team, std::span<const Parcel> inputs, const Parcel& output,
                           const Expr& expr) {
  Phase phase = sending_to_each(team, inputs);
  phase.moves.push_back(reduction_of(team, inputs[team.position()].at, output, expr));
  return phase;
}

Phase reduce_phase(const Team& team, std::span<const int> readers, const Parcel& input,
                   const Parcel* output, const Expr& expr) {
  Phase phase = sharing_with(team, readers, input);
  if (output != nullptr) phase.moves.push_back(reduction_of(team, input.at, *output, expr));
  return phase;
}

std::vector<Parcel> cut_parcel(const Parcel& whole, int dim, int parts,
                               std::span<const int64_t> sizes) {
  std::vector<Parcel> pieces;
  pieces.reserve(parts);
  Interval range;
  for (int i = 0; i < parts; ++i) {
    range = sizes.empty() ? chunk(whole.shape[dim], parts, i)
                          : Interval{range.end, range.end + sizes[i]};
    pieces.push_back(whole.slice(dim, range));
  }
  return pieces;
}

bool reduces_in_pieces(int64_t ranks, int64_t size_bytes) {
  // A round costs about as much as reading this from other cores.
  constexpr int64_t kRoundBytes = 16 * kKiB;
  return ranks > 2 && size_bytes > std::max<int64_t>(kRoundBytes / (ranks - 2), 16);
}

int dim_for_pieces(const Dims& shape, int64_t ranks) {
  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] % ranks == 0 || shape[d] >= 8 * ranks) return d;
  }
  return static_cast<int>(std::ranges::max_element(shape) - shape.begin());
}

Exchange plan_all_reduce(std::span<const int> hosts, int rank, const Parcel& input,
                         const Parcel& output, Reduction reduction, bool is_in_place) {
  const int size = static_cast<int>(hosts.size());
  const Expr expr = Expr::over(size, reduction);
  std::map<int, std::vector<int>> by_host;
  for (int i = 0; i < size; ++i) by_host[hosts[i]].push_back(i);
  const Team near{by_host[hosts[rank]], rank};
  const bool is_even = std::ranges::all_of(
      by_host, [&](const auto& host) { return host.second.size() == near.ranks.size(); });
  // A host's sum waits in the output, where a narrow float would be rounded a second time.
  if (!is_even || near.size() == 1 || near.size() == size || is_minifloat(input.at.dtype) ||
      !reduces_in_pieces(size, product(input.shape) * itemsize(input.at.dtype))) {
    return all_reduce_among(Team::whole(size, rank), input, output, expr, is_in_place);
  }
  Team far{{}, rank};
  for (const auto& [host, ranks] : by_host) far.ranks.push_back(ranks[near.position()]);
  // Every rank needs the same number of phases, also where pieces differ in size.
  return in_pieces(near, input, output, Expr::reduce(expr.op, 1, expr.factor),
                   [&](const Parcel& own) {
                     return in_pieces(far, own, own, Expr::reduce(expr.op, expr.divisor),
                                      [](const Parcel&) { return Exchange(); });
                   });
}

}  // namespace restride
