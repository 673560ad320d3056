#include "plan/fusion/lowering.h"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_set>

#include "core/check.h"
#include "plan/fusion/long_reductions.h"
#include "plan/fusion/piece_lowering.h"

namespace restride::plan {
namespace {

/// Beyond those that the largest cat needs by itself. A 7x7 stencil of a padded image takes 49.
constexpr size_t kMaxPieces = 256;

class Lowering {
 public:
  explicit Lowering(int first_temporary) : first_temporary_(first_temporary) {}

  std::vector<Move> moves_for(const Node& root, const Materialized& dst) {
    while (true) {
      if (std::optional<std::vector<Move>> moves = try_moves_for(root, dst))
        return std::move(*moves);
    }
  }

  size_t first_pass_for(std::span<const Move> moves) const {
    size_t pass = 0;
    for (const Move& move : moves) {
      for (const Operand& source : move.sources) {
        if (source.buffer >= first_temporary_)
          pass = std::max(pass, written_in_[source.buffer - first_temporary_] + 1);
      }
    }
    return pass;
  }

  void add(std::vector<Move> moves, size_t pass) {
    if (result.passes.size() <= pass) result.passes.resize(pass + 1);
    std::ranges::move(moves, std::back_inserter(result.passes[pass]));
  }

  Lowered result;

 private:
  struct Pending {
    Piece piece;
    /// For whose sake it has reduced loops.
    const Node* reduction = nullptr;
  };

  /// Nothing if it had to materialize a node that changes what the pieces should be.
  std::optional<std::vector<Move>> try_moves_for(const Node& root, const Materialized& dst) {
    std::vector<Move> moves;
    if (product(root.shape) == 0) return moves;
    std::vector<Pending> pending = {{Piece::whole(root.shape)}};
    std::vector<std::pair<const Node*, size_t>> pieces_made;
    std::unordered_map<const Node*, size_t> places;  // in that list
    size_t allowance = 0;
    while (!pending.empty()) {
      const auto [piece, reduction] = std::move(pending.back());
      pending.pop_back();
      auto outcome = lower_piece(root, piece, dst, substitutes_);
      if (Move* move = std::get_if<Move>(&outcome)) {
        if (reduction != nullptr && shorten(*reduction, *move)) {
          pending.push_back({piece.without_reduction()});
        } else {
          moves.push_back(std::move(*move));
        }
        continue;
      }
      const auto& [kind, node, split, loops, reason] = std::get<Obstacle>(outcome);
      if (kind == Obstacle::Kind::kRepeats) {
        materialize(*node, "it would be recomputed too many times");
        return std::nullopt;
      }
      if (kind == Obstacle::Kind::kReduction) {
        pending.push_back({piece.reducing(loops, terms_of(*node)), node});
        continue;
      }
      if (kind == Obstacle::Kind::kOwnPass) {
        materialize(node != nullptr ? *node : *reduction, std::string(reason));
        pending.push_back({piece.without_reduction()});
        continue;
      }
      std::vector<Piece> pieces = piece.split(split);
      for (size_t i = pieces.size(); i-- > 0;) pending.push_back({std::move(pieces[i]), reduction});
      const auto [place, is_first] = places.emplace(node, pieces_made.size());
      if (is_first) pieces_made.emplace_back(node, 0);
      if (is_first && node->kind == Node::Kind::kCat) allowance += node->operands.size();
      if (node == &root && !rearranges(root)) continue;
      pieces_made[place->second].second += pieces.size() - 1;
      if (pieces.size() > 1 && moves.size() + pending.size() > kMaxPieces + allowance) {
        relieve(*std::ranges::max_element(pieces_made, {}, [](auto made) {
                   return made.second;
                 })->first);
        return std::nullopt;
      }
    }
    return moves;
  }

  static bool rearranges(const Node& node) {
    return node.kind == Node::Kind::kReshape || node.kind == Node::Kind::kStrided;
  }

  bool shorten(const Node& reduction, const Move& move) {
    NodePtr steps = in_two_steps(reduction, move);
    return steps && substitutes_.shortened.emplace(&reduction, std::move(steps)).second;
  }

  void relieve(const Node& node) {
    if (rearranges(node)) {
      materialize(*node.operands[0],
                  fmt::format("its reshape to {} cannot be a view", to_string(node.shape)));
    } else {
      materialize(node, fmt::format("its borders would make more than {} regions", kMaxPieces));
    }
  }

  void materialize(const Node& node, std::string reason) {
    if (!begun_.insert(&node).second && !substitutes_.materialized.contains(&node))
      fail<Error>("fuse: cannot plan a value of shape {}, as {}; split the function there",
                  to_string(node.shape), reason);
    const int number = static_cast<int>(result.temporaries.size());
    const Materialized buffer{{first_temporary_ + number, Layout::contiguous(node.shape)},
                              node.is_unrounded ? DType::kFloat32 : node.dtype};
    result.temporaries.push_back({node.shape, buffer.dtype, std::move(reason)});
    written_in_.emplace_back();
    std::vector<Move> moves =
        moves_for(node.kind == Node::Kind::kStored ? *node.operands[0] : node, buffer);
    written_in_[number] = first_pass_for(moves);
    add(std::move(moves), written_in_[number]);
    substitutes_.materialized.emplace(&node, buffer);
  }

  int first_temporary_;
  Substitutes substitutes_;
  std::unordered_set<const Node*> begun_;  // one that needed itself would overflow the stack
  std::vector<size_t> written_in_;         // for each temporary, its pass
};

}  // namespace

Lowered lower(std::span<const LoweringTarget> targets, int first_temporary) {
  Lowering lowering(first_temporary);
  std::vector<Move> last;
  for (const LoweringTarget& target : targets) {
    std::vector<Move> moves = lowering.moves_for(*target.node, {target.dst, target.dtype});
    const size_t pass = lowering.first_pass_for(moves);
    if (target.is_new) {
      lowering.add(std::move(moves), pass);
    } else {
      std::ranges::move(moves, std::back_inserter(last));
    }
  }
  const size_t pass =
      std::max(lowering.first_pass_for(last) + 1, lowering.result.passes.size()) - 1;
  lowering.add(std::move(last), pass);
  return std::move(lowering.result);
}

}  // namespace restride::plan
