#include "plan/schedule/collectives.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/numbers/dtype_traits.h"

namespace restride::plan {
namespace {

size_t position_in(std::span<const int> ranks, int rank) {
  return std::ranges::find(ranks, rank) - ranks.begin();
}

void add_sends(const Pattern& pattern, const RankParts& own, Phase& phase) {
  if (pattern.readers) {
    phase.peers.assign(pattern.readers->begin(), pattern.readers->end());
    std::erase(phase.peers, own.rank);
    if (!phase.peers.empty()) phase.sends.push_back({own.rank, own.inputs[0]});
    return;
  }
  for (size_t i = 0; i < pattern.ranks.size(); ++i) {
    if (pattern.ranks[i] != own.rank) phase.sends.push_back({pattern.ranks[i], own.inputs[i]});
  }
}

/// Reduces `call` among `ranks` in pieces, does what `finish` says with this rank's, and gathers.
template <class Finish>
Exchange in_pieces(std::span<const int> ranks, const AllReduce& call, const Finish& finish) {
  const int size = static_cast<int>(ranks.size());
  const int dim = dim_for_pieces(call.input.shape, size);
  const std::vector<Part> pieces = cut_part(call.output, dim, size);
  const Part& own = pieces[position_in(ranks, call.rank)];
  const RankParts parts{call.rank, cut_part(call.input, dim, size), {own}};
  Exchange phases = finish(own);
  phases.insert(phases.begin(), plan_phase({ranks, {}, call.expr}, {&parts, 1}));
  if (call.has_native_gather && ranks.size() == call.hosts.size() &&
      call.output.shape[dim] % size == 0 && call.output.shape.size() < kMaxDims) {
    phases.push_back(
        {.native = {{CollectiveKind::kAllGather, own, by_piece(call.output, dim, size)}}});
  } else {
    phases.push_back(gather_pieces(ranks, call.rank, pieces));
  }
  return phases;
}

Exchange nothing_more(const Part& /*own*/) { return {}; }

Exchange native_all_reduce(std::vector<int> ranks, const AllReduce& call) {
  return {{.peers = std::move(ranks),
           .native = {{CollectiveKind::kAllReduce, call.input, call.output, call.expr}}}};
}

Exchange flat_all_reduce(const AllReduce& call) {
  const std::vector<int> ranks = all_ranks(static_cast<int>(call.hosts.size()));
  if (call.is_native_between_hosts) return native_all_reduce(ranks, call);
  if (reduces_in_pieces(std::ssize(ranks), call.input.size_bytes())) {
    return in_pieces(ranks, call, nothing_more);
  }
  const RankParts parts{call.rank, {call.input}, {call.output}, call.is_in_place};
  return {plan_phase({ranks, ranks, call.expr}, {&parts, 1})};
}

}  // namespace

Phase plan_phase(const Pattern& pattern, std::span<const RankParts> local) {
  const size_t size = pattern.ranks.size();
  const bool holds_all = local.size() == size;
  Phase phase{.is_shared = pattern.readers.has_value()};
  if (!holds_all) add_sends(pattern, local[0], phase);
  for (size_t i = 0; i < local.size(); ++i) {
    const RankParts& own = local[i];
    const size_t position = holds_all ? i : position_in(pattern.ranks, own.rank);
    const auto source = [&](size_t from) {
      if (!holds_all && from != position) {
        return Operand{remote_buffer(pattern.ranks[from]), own.outputs[0].at.dtype, 0, {}};
      }
      return local[holds_all ? from : 0].inputs[phase.is_shared ? 0 : position].at;
    };
    // A rank that only shares or only reduces its own piece writes nothing that it sends.
    phase.is_in_place |= own.is_in_place && phase.is_shared == pattern.reduction.has_value();
    for (size_t piece = 0; piece < own.outputs.size(); ++piece) {
      Move move{own.outputs[piece].shape, own.outputs[piece].at, {}, Expr()};
      if (pattern.reduction) {
        move.expr = *pattern.reduction;
        for (size_t from = 0; from < size; ++from) move.sources.push_back(source(from));
      } else if (piece != position || !own.is_in_place) {
        move.sources = {source(piece)};
      }
      if (!move.sources.empty()) phase.moves.push_back(std::move(move));
    }
  }
  return phase;
}

Plan plan_local_collective(OpTensors tensors, std::optional<int> split_dim, int concat_dim,
                           const std::optional<Expr>& reduction) {
  const int size = static_cast<int>(tensors.outputs.size());
  const auto whole = [](int buffer, TensorSpec tensor) {
    return Part::whole(buffer, tensor.dtype, *tensor.layout);
  };
  const std::vector<int> ranks = all_ranks(size);
  std::vector<RankParts> local;
  for (const int rank : ranks) {
    const Part input = whole(size + rank, tensors.inputs[rank]);
    local.push_back({rank,
                     split_dim ? cut_part(input, *split_dim, size) : std::vector{input},
                     {whole(rank, tensors.outputs[rank])}});
  }
  for (RankParts& own : local) {
    if (reduction) break;
    std::vector<int64_t> sizes(size);
    std::ranges::transform(local, sizes.begin(), [&](const RankParts& from) {
      return from.inputs[split_dim ? own.rank : 0].shape[concat_dim];
    });
    own.outputs = cut_part(own.outputs[0], concat_dim, size, sizes);
  }
  Pattern pattern{.ranks = ranks, .reduction = reduction};
  if (!split_dim) pattern.readers = ranks;
  return Plan(plan_phase(pattern, local).moves);
}

Exchange plan_all_reduce(const AllReduce& call) {
  const int size = static_cast<int>(call.hosts.size());
  std::map<int, std::vector<int>> by_host;
  for (int i = 0; i < size; ++i) by_host[call.hosts[i]].push_back(i);
  const std::vector<int>& near = by_host[call.hosts[call.rank]];
  const bool is_even = std::ranges::all_of(
      by_host, [&](const auto& host) { return host.second.size() == near.size(); });
  // A host's sum waits in the output, where a narrow float would be rounded a second time.
  if (!is_even || near.size() == 1 || by_host.size() == 1 || is_minifloat(call.input.at.dtype) ||
      !reduces_in_pieces(size, call.input.size_bytes())) {
    return flat_all_reduce(call);
  }
  std::vector<int> far;
  far.reserve(by_host.size());
  for (const auto& [host, ranks] : by_host) far.push_back(ranks[position_in(near, call.rank)]);
  AllReduce on_host = call;
  on_host.expr.divisor = 1;
  return in_pieces(near, on_host, [&](const Part& own) {
    const AllReduce between{{}, call.rank, own, own, Expr::reduce(call.expr.op, call.expr.divisor)};
    // In pieces at any size: every rank needs as many phases, also where their pieces differ.
    return call.is_native_between_hosts ? native_all_reduce(far, between)
                                        : in_pieces(far, between, nothing_more);
  });
}

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<Part> cut_part(const Part& whole, int dim, int parts, std::span<const int64_t> sizes) {
  std::vector<Part> pieces;
  pieces.reserve(parts);
  Interval range;
  for (int i = 0; i < parts; ++i) {
    range = sizes.empty() ? chunk(whole.shape[dim], parts, i)
                          : Interval{range.end, range.end + sizes[i]};
    pieces.push_back(whole.slice(dim, range));
  }
  return pieces;
}

Part by_piece(Part whole, int dim, int parts) {
  whole.shape[dim] /= parts;
  whole.at.strides_bytes.insert(0, whole.shape[dim] * whole.at.strides_bytes[dim]);
  whole.shape.insert(0, parts);
  return whole;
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

Phase gather_pieces(std::span<const int> ranks, int rank, std::vector<Part> pieces) {
  const Part own = pieces[position_in(ranks, rank)];
  const RankParts parts{rank, {own}, std::move(pieces), /*is_in_place=*/true};
  return plan_phase({ranks, ranks}, {&parts, 1});
}

}  // namespace restride::plan
