#include "plan/schedule/route.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/text.h"

namespace restride {
namespace {

using Reaches = FunctionRef<bool(plan::Place, plan::Place)>;

/// The moves that one device runs together: (stage, device). A stage reads only earlier ones.
using BatchId = std::pair<int, plan::Place>;

/// A box, and the batch that writes it unless it is an input.
struct Value {
  plan::Operand operand;
  std::optional<BatchId> producer{};
};

/// A move whose sources may be anywhere.
struct Wish {
  Dims shape;
  plan::Operand dst;
  std::vector<Value> sources;
  plan::Expr expr;
};

/// Piece `index` of `parts`, cut along the outermost dimension that has enough, or the longest.
plan::Move piece_of(const plan::Move& move, int64_t parts, int64_t index) {
  const auto* cut = std::ranges::find_if(move.shape, [&](int64_t n) { return n >= 4 * parts; });
  if (cut == move.shape.end()) cut = std::ranges::max_element(move.shape);
  const auto d = static_cast<int>(cut - move.shape.begin());
  return plan::sliced(move, d, chunk(move.shape[d], parts, index));
}

Wish wish_for(const plan::Move& move) {
  Wish wish{move.shape, move.dst, {}, move.expr};
  for (const plan::Operand& source : move.sources) wish.sources.push_back({source});
  return wish;
}

Topology resolve(const plan::RouteOptions& options, Reaches reaches) {
  if (options.topology != Topology::kAuto) return options.topology;
  const std::vector<plan::Place>& order = options.order;
  const auto linked = [&](plan::Place a, plan::Place b) {
    return a == b || (reaches(a, b) && reaches(b, a));
  };
  bool direct = true;
  bool line = true;
  for (size_t i = 0; i < order.size(); ++i) {
    for (size_t j = 0; j < i; ++j) direct = direct && linked(order[i], order[j]);
    line = line && (i == 0 || linked(order[i - 1], order[i]));
  }
  if (direct || !line) return Topology::kDirect;
  return linked(order.front(), order.back()) ? Topology::kRing : Topology::kLine;
}

class Router {
 public:
  Router(std::span<const plan::Place> places, Reaches reaches, const plan::RouteOptions& options)
      : places_(places),
        reaches_(reaches),
        options_(options),
        topology_(resolve(options, reaches)),
        scratch_(places.size()) {
    for (const plan::Place place : options.order) positions_.emplace(place, positions_.size());
  }

  plan::Schedule route(const plan::Plan& plan) {
    std::vector<Wish> wishes = share_reductions(plan);
    // Nearest first, so that a device further on finds a box at its neighbour's.
    std::ranges::stable_sort(wishes, {}, [&](const Wish& wish) { return hops(wish); });
    for (const Wish& wish : wishes) grant(wish);
    return finish();
  }

 private:
  struct Batch {
    std::vector<plan::Move> moves;
    std::set<BatchId> after;
  };
  using BoxAt = std::pair<std::vector<int64_t>, plan::Place>;

  plan::Place place_of(const plan::Operand& operand) const {
    const auto buffer = static_cast<size_t>(operand.buffer);
    return buffer < places_.size() ? places_[buffer]
                                   : scratch_.buffers()[buffer - places_.size()].place;
  }
  plan::Place place_of(const Value& value) const { return place_of(value.operand); }

  static BoxAt box_at(const Dims& shape, const plan::Operand& operand, plan::Place place) {
    return {plan::value_key({shape, {}, {operand}, plan::Expr()}), place};
  }

  /// Signed, the shorter way round a ring.
  int64_t steps_between(plan::Place from, plan::Place to) const {
    const int64_t count = std::ssize(positions_);
    const int64_t steps = positions_.at(to) - positions_.at(from);
    if (topology_ == Topology::kLine) return steps;
    const int64_t forward = (steps + count) % count;
    return 2 * forward <= count ? forward : forward - count;
  }

  plan::Place neighbour(plan::Place device, int64_t side) const {
    const int64_t count = std::ssize(positions_);
    return options_.order[(positions_.at(device) + side + count) % count];
  }

  int64_t hops(plan::Place from, plan::Place to) const {
    return topology_ == Topology::kDirect ? 1 : std::abs(steps_between(from, to));
  }

  int64_t hops(const Wish& wish) const {
    int64_t most = 0;
    for (const Value& source : wish.sources) {
      most = std::max(most, hops(place_of(source), place_of(wish.dst)));
    }
    return most;
  }

  /// `device` can read the sources.
  Value emit(plan::Place device, const Dims& shape, const plan::Operand& dst,
             const std::vector<Value>& sources, const plan::Expr& expr) {
    BatchId id{plan::is_host(device) ? -1 : 0, device};
    for (const Value& source : sources) {
      if (source.producer) id.first = std::max(id.first, source.producer->first + 1);
    }
    Batch& batch = batches_[id];
    plan::Move& move = batch.moves.emplace_back(plan::Move{shape, dst, {}, expr});
    for (const Value& source : sources) {
      move.sources.push_back(source.operand);
      if (source.producer) batch.after.insert(*source.producer);
    }
    return {dst, id};
  }

  /// One hop: `value` itself if `device` can read it, and else its copy in pinned memory.
  Value readable(const Dims& shape, const Value& value, plan::Place device) {
    const plan::Place place = place_of(value);
    const auto buffer = static_cast<size_t>(value.operand.buffer);
    const bool is_open = buffer >= options_.out_of_reach.size() || !options_.out_of_reach[buffer];
    const bool is_direct = plan::is_host(place)
                               ? place == plan::kPinnedHost || !options_.stages_uploads
                               : place == device || (is_open && reaches_(device, place));
    if (is_direct || plan::is_host(device)) return value;
    const auto [entry, added] =
        copies_.try_emplace(box_at(shape, value.operand, plan::kPinnedHost));
    if (added && plan::is_host(place)) {
      const auto [distinct, packed] = scratch_.take_like(plan::kPinnedHost, shape, value.operand);
      entry->second = emit(place, distinct, packed, {value}, plan::Expr());
    } else if (added) {
      entry->second =
          emit(place, shape, scratch_.take(plan::kPinnedHost, shape, value.operand.dtype), {value},
               plan::Expr());
    }
    return entry->second;
  }

  /// Any number of hops.
  Value relay(const Dims& shape, const Value& value, plan::Place device) {
    if (hops(place_of(value), device) <= 1) return readable(shape, value, device);
    const plan::Place before =
        neighbour(device, steps_between(place_of(value), device) > 0 ? -1 : 1);
    const auto [entry, added] = copies_.try_emplace(box_at(shape, value.operand, before));
    if (added) {
      const Value source = relay(shape, value, before);
      entry->second = emit(before, shape, scratch_.take(before, shape, value.operand.dtype),
                           {source}, plan::Expr());
    }
    return readable(shape, entry->second, device);
  }

  /// A source as a term of partial results, which stay in float32 so that the whole rounds once.
  Value term_of(const Wish& wish, const Value& source) {
    const bool rounds = wish.expr.op == ReduceOp::kSum || wish.expr.op == ReduceOp::kProduct;
    const DType dtype = source.operand.dtype;
    const DType wide = rounds ? computed_in(dtype) : dtype;
    if (wide == dtype && wish.expr.factor == 1) return source;
    return emit(place_of(source), wish.shape, scratch_.take(place_of(source), wish.shape, wide),
                {source}, plan::Expr::reduce(ReduceOp::kSum, 1, wish.expr.factor));
  }

  /// What `device` combines: its own sources, and the partial result of each neighbour that is
  /// further from the destination.
  std::vector<Value> terms_at(const Wish& wish, plan::Place device) {
    const int64_t here = steps_between(place_of(wish.dst), device);
    std::vector<Value> terms;
    const auto add_beyond = [&](int64_t side) {
      const plan::Place next = neighbour(device, side);
      if (here * side < 0 || steps_between(place_of(wish.dst), next) != here + side) return;
      std::vector<Value> theirs = terms_at(wish, next);
      if (theirs.empty()) return;
      if (theirs.size() > 1 || place_of(theirs[0]) != next) {
        theirs = {emit(next, wish.shape, scratch_.take(next, wish.shape, theirs[0].operand.dtype),
                       theirs, plan::Expr::reduce(wish.expr.op))};
      }
      terms.push_back(readable(wish.shape, theirs[0], device));
    };
    add_beyond(-1);
    for (const Value& source : wish.sources) {
      if (place_of(source) == device) terms.push_back(term_of(wish, source));
    }
    add_beyond(1);
    return terms;
  }

  /// The destination's device; for host memory, the first source's that has one.
  plan::Place runner_of(const Wish& wish) const {
    if (!plan::is_host(place_of(wish.dst))) return place_of(wish.dst);
    for (const Value& source : wish.sources) {
      if (!plan::is_host(place_of(source))) return place_of(source);
    }
    return plan::kPageableHost;
  }

  Value grant(const Wish& wish) {
    const plan::Place device = runner_of(wish);
    if (wish.sources.size() > 1 && hops(wish) > 1) {
      return emit(device, wish.shape, wish.dst, terms_at(wish, device),
                  plan::Expr::reduce(wish.expr.op, wish.expr.divisor));
    }
    std::vector<Value> sources;
    sources.reserve(wish.sources.size());
    for (const Value& source : wish.sources) sources.push_back(relay(wish.shape, source, device));
    if (options_.stages_downloads && !plan::is_host(device) &&
        place_of(wish.dst) == plan::kPageableHost) {
      const plan::Operand packed =
          scratch_.take_like(plan::kPinnedHost, wish.shape, wish.dst).second;
      return emit(plan::kPageableHost, wish.shape, wish.dst,
                  {emit(device, wish.shape, packed, sources, wish.expr)}, plan::Expr());
    }
    Value result = emit(device, wish.shape, wish.dst, sources, wish.expr);
    if (topology_ != Topology::kDirect && wish.expr.kind == plan::Expr::Kind::kCopy &&
        wish.dst.dtype == wish.sources[0].operand.dtype) {
      copies_.emplace(box_at(wish.shape, wish.sources[0].operand, device), result);
    }
    return result;
  }

  /// Where several devices want one reduction, has each compute a piece, and returns the copies
  /// that spread the pieces among the other moves. On a ring or a line each device would add in
  /// another order, so there it is also what gives them the same bits.
  std::vector<Wish> share_reductions(const plan::Plan& plan) {
    std::vector<Wish> wishes;
    std::map<std::vector<int64_t>, std::vector<const plan::Move*>> alike;
    for (const plan::Move& move : plan.moves()) {
      if (move.sources.size() > 1 && !plan::is_host(place_of(move.dst))) {
        alike[plan::value_key(move)].push_back(&move);
      } else {
        wishes.push_back(wish_for(move));
      }
    }
    for (const auto& [key, moves] : alike) {
      std::set<plan::Place> devices;
      for (const plan::Move* move : moves) devices.insert(place_of(move->dst));
      const int64_t bytes = product(moves[0]->shape) * itemsize(moves[0]->dst.dtype);
      if (devices.size() > 2 &&
          (topology_ != Topology::kDirect || bytes >= options_.shared_reduction_bytes)) {
        reduce_in_pieces(moves, wishes);
      } else {
        for (const plan::Move* move : moves) wishes.push_back(wish_for(*move));
      }
    }
    return wishes;
  }

  void reduce_in_pieces(const std::vector<const plan::Move*>& moves, std::vector<Wish>& copies) {
    const int64_t parts = std::ssize(moves);
    for (int64_t i = 0; i < parts; ++i) {
      const plan::Move piece = piece_of(*moves[i], parts, i);
      if (product(piece.shape) == 0) continue;
      const Value reduced = grant(wish_for(piece));
      for (const plan::Move* other : moves) {
        if (other == moves[i]) continue;
        plan::Operand dst = other->dst;
        dst.offset_bytes += piece.dst.offset_bytes - moves[i]->dst.offset_bytes;
        copies.push_back({piece.shape, dst, {reduced}, plan::Expr()});
      }
    }
  }

  std::vector<std::vector<plan::Move>> split_over_links(plan::Place device,
                                                        std::vector<plan::Move> moves) const {
    std::vector<std::vector<plan::Move>> links(plan::is_host(device) ? 1 : options_.num_links);
    const auto is_elsewhere = [&](const plan::Operand& operand) {
      return place_of(operand) != device;
    };
    for (plan::Move& move : moves) {
      if (links.size() == 1 ||
          !(is_elsewhere(move.dst) || std::ranges::any_of(move.sources, is_elsewhere))) {
        links[0].push_back(std::move(move));
        continue;
      }
      for (int link = 0; link < options_.num_links; ++link) {
        links[link].push_back(piece_of(move, options_.num_links, link));
      }
    }
    return links;
  }

  plan::Schedule finish() {
    plan::Schedule schedule{.scratch = scratch_.buffers()};
    std::multimap<BatchId, size_t> steps_of;
    for (auto& [id, batch] : batches_) {
      std::vector<size_t> after;
      for (const BatchId& producer : batch.after) {
        for (auto [step, end] = steps_of.equal_range(producer); step != end; ++step) {
          after.push_back(step->second);
        }
      }
      int link = 0;
      for (std::vector<plan::Move>& moves : split_over_links(id.second, std::move(batch.moves))) {
        const int own_link = link++;
        plan::Plan plan(std::move(moves));
        if (plan.moves().empty()) continue;
        if (!plan::is_host(id.second)) steps_of.emplace(id, schedule.steps.size());
        plan::Step& step = schedule.add(std::move(plan), id.second);
        step.link = own_link;
        step.after = after;
      }
    }
    return schedule;
  }

  std::span<const plan::Place> places_;
  Reaches reaches_;
  const plan::RouteOptions& options_;
  Topology topology_;
  std::map<plan::Place, int64_t> positions_;
  std::map<BatchId, Batch> batches_;
  std::map<BoxAt, Value> copies_;
  plan::ScratchSpace scratch_;
};

}  // namespace

Topology parse_topology(std::string_view name) {
  constexpr std::array<std::string_view, 4> kNames = {"auto", "direct", "ring", "line"};
  return parse_choice<Topology>("topology", name, kNames);
}

plan::Schedule plan::plan_route(const plan::Plan& plan, std::span<const plan::Place> places,
                                Reaches reaches, const plan::RouteOptions& options) {
  return Router(places, reaches, options).route(plan);
}

}  // namespace restride
