#include "plan/schedule/changes.h"

#include <algorithm>
#include <map>

#include "plan/schedule/collectives.h"

namespace restride::plan {
namespace {

std::optional<int64_t> position_of(const Holding& side, int rank) {
  const auto found = std::ranges::find(side.owners, rank);
  if (found == side.owners.end()) return std::nullopt;
  return found - side.owners.begin();
}

/// Whether all ranks that read from a source take the whole of its local tensor.
bool only_gathers(const Sharding& from, const Sharding& to, bool same_mesh) {
  const Placements& wanted = to.placements();
  for (size_t axis = 0; axis < wanted.size(); ++axis) {
    if (same_mesh && from.placements()[axis] == wanted[axis]) continue;
    if (!std::holds_alternative<Replicate>(wanted[axis])) return false;
    const std::optional<int64_t> dim = same_mesh ? cut_dim(from.placements()[axis]) : std::nullopt;
    // A later axis would now cut the whole dimension, and no longer this axis's pieces.
    if (dim && std::any_of(wanted.begin() + static_cast<int64_t>(axis), wanted.end(),
                           [&](const Placement& later) { return cut_dim(later) == dim; })) {
      return false;
    }
  }
  return true;
}

class ChangePlanner {
 public:
  explicit ChangePlanner(Process process) : hosts_(process.hosts), rank_(process.rank) {}

  void add(const ShardingChange& change) {
    const Sharding& from = *change.from.sharding;
    const Sharding& to = *change.to.sharding;
    const bool same_mesh = change.is_same_mesh;
    Redistribution redistribution(from, to, same_mesh);
    // The router shares a reduction among devices, because that depends on their wiring.
    if (holds_all()) return add_moves(change, redistribution, phase_for(Kind::kPairwise, {}));
    const Dims largest = to.local_shape(0);
    const int64_t sharers = redistribution.num_sharers();
    const bool in_pieces = reduces_in_pieces(sharers, product(largest) * itemsize(to.dtype()));
    const int dim = in_pieces ? dim_for_pieces(largest, sharers) : 0;
    if (in_pieces) redistribution.reduce_in_pieces(dim);

    const bool is_shared = !in_pieces && only_gathers(from, to, same_mesh);
    std::vector<int64_t> key;
    if (is_shared || redistribution.reduces()) key = pattern_of(change, same_mesh);
    Phase& phase = phase_for(is_shared ? Kind::kShared : Kind::kPairwise, key);
    add_sends(change, redistribution, phase);
    add_moves(change, redistribution, phase);
    if (in_pieces) add_gather(change, redistribution, dim, phase_for(Kind::kGathered, key));
  }

  Exchange finish() {
    Exchange exchange;
    for (auto& [key, phase] : phases_) {
      std::ranges::sort(phase.peers);
      phase.peers.erase(std::ranges::unique(phase.peers).begin(), phase.peers.end());
      exchange.push_back(std::move(phase));
    }
    return exchange;
  }

 private:
  /// In the order in which they run.
  enum class Kind : uint8_t { kPairwise, kShared, kGathered };

  bool holds_all() const { return hosts_.empty(); }

  /// Tensors with one pattern have the same readers, and reduce among the same ranks.
  static std::vector<int64_t> pattern_of(const ShardingChange& change, bool same_mesh) {
    std::vector<int64_t> key;
    for (const Holding* side : {&change.from, &change.to}) {
      const Dims& mesh = side->sharding->mesh_shape();
      key.push_back(mesh.size());
      key.insert(key.end(), mesh.begin(), mesh.end());
      key.insert(key.end(), side->owners.begin(), side->owners.end());
    }
    const Placements& from = change.from.sharding->placements();
    for (size_t axis = 0; axis < from.size(); ++axis) {
      const Placement& to = same_mesh ? change.to.sharding->placements()[axis] : from[axis];
      const bool stays = same_mesh && from[axis] == to;
      key.push_back(stays ? -1 : static_cast<int64_t>(from[axis].index() * 4 + to.index()));
    }
    return key;
  }

  Phase& phase_for(Kind kind, const std::vector<int64_t>& key) {
    Phase& phase = phases_[{kind, key}];
    phase.is_shared = kind != Kind::kPairwise;
    return phase;
  }

  auto distance_in(const ShardingChange& change) const {
    return [this, &change](int64_t source, int64_t target) {
      const int64_t from = change.from.owners[source];
      const int64_t to = change.to.owners[target];
      const int64_t size = std::ssize(hosts_);
      if (from == to || holds_all()) return int64_t{from == to ? 0 : 1};
      return (hosts_[from] == hosts_[to] ? size : 2 * size) +
             (source - target % size + size) % size;
    };
  }

  void add_sends(const ShardingChange& change, const Redistribution& redistribution, Phase& phase) {
    const std::optional<int64_t> own = position_of(change.from, rank_);
    if (!own) return;
    const LocalBuffer local = change.from.locals[0];
    std::optional<int> first_reader;
    redistribution.for_each_read(
        *own, distance_in(change), [&](int64_t target, const Dims& shape, const Dims& start) {
          const auto peer = static_cast<int>(change.to.owners[target]);
          if (peer == rank_) return;
          if (phase.is_shared) {
            phase.peers.push_back(peer);
            first_reader = first_reader.value_or(peer);
            if (peer != first_reader) return;
          }
          const DType dtype = change.from.sharding->dtype();
          phase.sends.push_back({phase.is_shared ? rank_ : peer,
                                 {shape, Operand::of(local.buffer, dtype, *local.layout, start)},
                                 redistribution.dtype_in_transit()});
        });
  }

  void add_moves(const ShardingChange& change, const Redistribution& redistribution, Phase& phase) {
    const auto source_of = [&](int64_t source) {
      if (holds_all()) return change.from.locals[source];
      const int64_t process = change.from.owners[source];
      // A remote box has no strides, so any layout with enough dimensions does.
      return process == rank_ ? change.from.locals[0]
                              : LocalBuffer{remote_buffer(process), change.to.locals[0].layout};
    };
    const size_t first = phase.moves.size();
    int64_t target = holds_all() ? 0 : position_of(change.to, rank_).value_or(0);
    for (const LocalBuffer& local : change.to.locals) {
      redistribution.append_moves(target++, local, source_of, distance_in(change), phase.moves);
    }
    for (Move& move : std::span(phase.moves).subspan(first)) {
      for (Operand& source : move.sources) {
        if (is_remote(source.buffer)) source.dtype = redistribution.dtype_in_transit();
      }
    }
  }

  void add_gather(const ShardingChange& change, const Redistribution& redistribution, int dim,
                  Phase& phase) const {
    const std::optional<int64_t> own = position_of(change.to, rank_);
    if (!own) return;
    std::vector<int> sharers;
    for (const int64_t sharer : redistribution.sharers_of(*own)) {
      sharers.push_back(static_cast<int>(change.to.owners[sharer]));
    }
    const auto [buffer, layout] = change.to.locals[0];
    const Part whole = Part::whole(buffer, change.to.sharding->dtype(), *layout);
    const Phase gather =
        gather_pieces(sharers, rank_, cut_part(whole, dim, static_cast<int>(sharers.size())));
    phase.peers = gather.peers;
    phase.sends.insert(phase.sends.end(), gather.sends.begin(), gather.sends.end());
    phase.moves.insert(phase.moves.end(), gather.moves.begin(), gather.moves.end());
  }

  std::span<const int> hosts_;
  int rank_;
  std::map<std::pair<Kind, std::vector<int64_t>>, Phase> phases_;
};

}  // namespace

Exchange plan_changes(std::span<const ShardingChange> changes, std::optional<Process> process) {
  ChangePlanner planner(process.value_or(Process()));
  for (const ShardingChange& change : changes) planner.add(change);
  return planner.finish();
}

}  // namespace restride::plan
