#include "plan/fusion/lowering.h"

#include <fmt/core.h>

#include <algorithm>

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

  Lowered result;

 private:
  /// Nothing if it had to materialize a node, which changes what the pieces should be.
  std::optional<std::vector<Move>> try_moves_for(const Node& root, const Materialized& dst) {
    std::vector<Move> moves;
    if (product(root.shape) == 0) return moves;
    std::vector<Piece> pending = {Piece::whole(root.shape)};
    std::vector<std::pair<const Node*, size_t>> pieces_made;
    size_t allowance = 0;
    while (!pending.empty()) {
      const Piece piece = std::move(pending.back());
      pending.pop_back();
      auto outcome = lower_piece(root, piece, dst, materialized_);
      if (Move* move = std::get_if<Move>(&outcome)) {
        moves.push_back(std::move(*move));
        continue;
      }
      const auto& [node, split] = std::get<Obstacle>(outcome);
      if (!split) {
        materialize(*node, "it would be recomputed too many times");
        return std::nullopt;
      }
      const std::vector<Piece> pieces = piece.split(*split);
      pending.insert(pending.end(), pieces.rbegin(), pieces.rend());
      allowance = std::max(allowance, node->operands.size());
      if (node == &root && root.kind != Node::Kind::kReshape) continue;
      auto entry = std::ranges::find(pieces_made, node, &std::pair<const Node*, size_t>::first);
      if (entry == pieces_made.end()) entry = pieces_made.emplace(entry, node, 0);
      entry->second += pieces.size() - 1;
      if (moves.size() + pending.size() > kMaxPieces + allowance) {
        relieve(*std::ranges::max_element(pieces_made, {}, [](auto made) {
                   return made.second;
                 })->first);
        return std::nullopt;
      }
    }
    return moves;
  }

  void relieve(const Node& node) {
    if (node.kind == Node::Kind::kReshape) {
      materialize(*node.operands[0],
                  fmt::format("its reshape to {} cannot be a view", to_string(node.shape)));
    } else {
      materialize(node, fmt::format("its borders would make more than {} regions", kMaxPieces));
    }
  }

  void materialize(const Node& node, std::string reason) {
    const int number = static_cast<int>(result.temporaries.size());
    const Materialized buffer{{first_temporary_ + number, Layout::contiguous(node.shape)},
                              node.is_unrounded ? DType::kFloat32 : node.dtype};
    result.temporaries.push_back({node.shape, buffer.dtype, std::move(reason)});
    std::vector<Move> moves = moves_for(node, buffer);
    result.passes.push_back(std::move(moves));
    materialized_.emplace(&node, buffer);
  }

  int first_temporary_;
  MaterializedNodes materialized_;
};

}  // namespace

Lowered lower(std::span<const LoweringTarget> targets, int first_temporary) {
  Lowering lowering(first_temporary);
  std::vector<Move> last;
  for (const LoweringTarget& target : targets) {
    std::ranges::move(lowering.moves_for(*target.node, {target.dst, target.dtype}),
                      std::back_inserter(last));
  }
  lowering.result.passes.push_back(std::move(last));
  return std::move(lowering.result);
}

}  // namespace restride::plan
