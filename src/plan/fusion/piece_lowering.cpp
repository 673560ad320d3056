#include "plan/fusion/piece_lowering.h"

#include <algorithm>

#include "core/numbers/dtype_traits.h"

namespace restride::plan {
namespace {

using Kind = Node::Kind;

/// Beyond this many repeats, a pass of its own costs less. A 5x5 stencil, or a sum over 64 heads
/// of a few ops, stays below it.
constexpr int kMaxRepeatedValues = 1024;

/// Every method gives an instruction's number, or nothing once there is an obstacle.
class PieceLowering {
 public:
  using Value = std::optional<int>;

  PieceLowering(const Dims& loops, const MaterializedNodes& materialized)
      : loops_(loops), materialized_(materialized) {}

  Value value_of(const Node& node, const IndexMap& map) {
    if (const Value value = leaf(node, map)) return value;
    std::vector<int64_t> position = position_of(map);
    auto& known = values_[&node];
    if (const auto found = known.find(position); found != known.end()) return found->second;
    if (!known.empty() && ++repeats_ > kMaxRepeatedValues) return blocked_by_repeats();
    if (known.empty()) visited_.push_back(&node);
    const Value value = compute(node, map);
    if (value) known.emplace(std::move(position), *value);
    return value;
  }

  Move finish(int value, const Operand& dst) {
    Formula formula = builder_.finish(builder_.cast(value, dst.dtype));
    Move move{loops_, dst, {}, Expr()};
    for (Instruction& instruction : formula) {
      if (instruction.kind != Instruction::Kind::kLoad) continue;
      move.sources.push_back(sources_[instruction.args[0]]);
      instruction.args[0] = static_cast<int>(move.sources.size()) - 1;
    }
    const bool only_casts = formula.size() == 2 && formula[1].kind == Instruction::Kind::kCast;
    if (formula.size() == 1 && move.sources.empty()) {
      move.expr = Expr::fill(formula[0].value);
    } else if (formula.size() > 1 && !only_casts) {
      move.expr = Expr::compute(std::move(formula));
    }
    return move;
  }

  Operand operand_of(const Materialized& tensor, const IndexMap& map) const {
    const Layout& layout = tensor.view.layout;
    Affine bytes{0, Dims::filled(loops_.size(), 0)};
    bytes.add(linearize(map, layout.strides(), layout.offset(), loops_.size()),
              itemsize(tensor.dtype));
    return {tensor.view.buffer, tensor.dtype, bytes.base, bytes.steps};
  }

  Obstacle obstacle;

 private:
  // What is `noinline` stays out of the frame of `value_of`, which recurses through the graph.

  Value blocked(Obstacle found) {
    obstacle = std::move(found);
    return std::nullopt;
  }

  [[gnu::noinline]] Value blocked_by_repeats() { return blocked({most_repeated()}); }

  /// Nothing if the node has to be computed.
  [[gnu::noinline]] Value leaf(const Node& node, const IndexMap& map) {
    if (node.view) return load(operand_of({*node.view, node.dtype}, map));
    if (const auto found = materialized_.find(&node); found != materialized_.end()) {
      return load(operand_of(found->second, map));
    }
    if (node.kind == Kind::kConstant) return builder_.constant(node.value, node.value_dtype);
    return std::nullopt;
  }

  [[gnu::noinline]] static std::vector<int64_t> position_of(const IndexMap& map) {
    std::vector<int64_t> position;
    for (const Affine& index : map) {
      position.push_back(index.base);
      position.insert(position.end(), index.steps.begin(), index.steps.end());
    }
    return position;
  }

  /// The node to compute by itself: one whose users make a moderate number of copies of it, so that
  /// a chain of stencils is cut into runs of a few.
  const Node* most_repeated() const {
    constexpr size_t kModerate = 32;
    return *std::ranges::max_element(visited_, {}, [&](const Node* node) {
      const size_t copies = values_.at(node).size();
      if (node == visited_[0]) return std::pair(false, -kMaxElements);
      return std::pair(copies > 1, copies <= kModerate ? static_cast<int64_t>(copies) : 0);
    });
  }

  int load(const Operand& operand) {
    auto found = std::ranges::find(sources_, operand);
    if (found == sources_.end()) found = sources_.insert(found, operand);
    return builder_.load(static_cast<int>(found - sources_.begin()), operand.dtype);
  }

  Value compute(const Node& node, const IndexMap& map) {
    switch (node.kind) {
      case Kind::kReshape:
        return reshaped(node, map);
      case Kind::kPad:
        return padded(node, map);
      case Kind::kCat:
        return joined(node, map);
      case Kind::kPointwise:
        return applied(node, map);
      case Kind::kSum:
        return summed(node, map);
      case Kind::kCast: {
        const Value value = value_of(*node.operands[0], map);
        return value ? builder_.cast(*value, node.rounds ? node.dtype : computed_in(node.dtype))
                     : value;
      }
      default:
        return value_of(*node.operands[0], through_view(node, map));
    }
  }

  [[gnu::noinline]] IndexMap through_view(const Node& node, const IndexMap& map) const {
    IndexMap inner = map;
    const Affine zero{0, Dims::filled(loops_.size(), 0)};
    if (node.kind == Kind::kSlice) {
      inner[node.dim] = {node.start, zero.steps};
      inner[node.dim].add(map[node.dim], node.step);
    }
    for (int d = 0; d < node.shape.size(); ++d) {
      if (node.kind == Kind::kPermute) inner[node.order[d]] = map[d];
      if (node.kind == Kind::kExpand && node.operands[0]->shape[d] == 1) inner[d] = zero;
    }
    return inner;
  }

  [[gnu::noinline]] Value reshaped(const Node& node, const IndexMap& map) {
    const Node& x = *node.operands[0];
    if (const auto found = materialized_.find(&x); found != materialized_.end()) {
      const Materialized& buffer = found->second;
      return load(
          operand_of({{buffer.view.buffer, Layout::contiguous(node.shape)}, buffer.dtype}, map));
    }
    if (node.pushed_down) return value_of(*node.pushed_down, map);
    auto inner = unravel(linearize(map, Layout::contiguous(node.shape).strides(), 0, loops_.size()),
                         loops_, x.shape);
    if (auto* split = std::get_if<Split>(&inner)) return blocked({&node, std::move(*split)});
    return value_of(x, std::get<IndexMap>(inner));
  }

  /// False, with an obstacle, if the piece reaches across any of the `boundaries`.
  bool stays_between(const Node& node, const Affine& index, std::vector<int64_t> boundaries) {
    const Interval range = index.range(loops_);
    std::erase_if(boundaries, [&](int64_t at) { return at <= range.begin || at >= range.end; });
    if (!boundaries.empty()) blocked({&node, split_at(index, loops_, boundaries)});
    return boundaries.empty();
  }

  [[gnu::noinline]] Value padded(const Node& node, IndexMap map) {
    const int64_t size = node.operands[0]->shape[node.dim];
    Affine& index = map[node.dim];
    index.base -= node.start;
    if (size > 0 && !stays_between(node, index, {0, size})) return std::nullopt;
    if (index.base < 0 || index.base >= size)
      return builder_.constant(node.value, node.value_dtype);
    return value_of(*node.operands[0], map);
  }

  [[gnu::noinline]] Value joined(const Node& node, IndexMap map) {
    std::vector<int64_t> starts = {0};
    for (const NodePtr& x : node.operands) starts.push_back(starts.back() + x->shape[node.dim]);
    Affine& index = map[node.dim];
    if (!stays_between(node, index, starts)) return std::nullopt;
    const auto which = std::ranges::upper_bound(starts, index.base) - starts.begin() - 1;
    index.base -= starts[which];
    return value_of(*node.operands[which], map);
  }

  Value applied(const Node& node, const IndexMap& map) {
    std::array<int, 3> args{};
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Value value = value_of(*node.operands[i], map);
      if (!value) return value;
      args[i] = builder_.cast(*value, computed_in(node.operands[i]->dtype));
    }
    return builder_.apply(node.op, args, computed_in(node.dtype));
  }

  [[gnu::noinline]] Value summed(const Node& node, IndexMap map) {
    const DType dtype = computed_in(node.dtype);
    Value total;
    for (int64_t i = 0; i < node.operands[0]->shape[node.dim]; ++i) {
      map[node.dim] = {i, Dims::filled(loops_.size(), 0)};
      const Value value = value_of(*node.operands[0], map);
      if (!value) return value;
      const int term = builder_.cast(*value, dtype);
      total = total ? builder_.apply(Pointwise::kAdd, {*total, term}, dtype) : term;
    }
    return total ? total : builder_.constant({}, dtype);
  }

  const Dims& loops_;
  const MaterializedNodes& materialized_;
  FormulaBuilder builder_;
  std::vector<Operand> sources_;
  std::unordered_map<const Node*, std::map<std::vector<int64_t>, int>> values_;
  std::vector<const Node*> visited_;  // users before what they use
  int repeats_ = 0;
};

}  // namespace

std::variant<Move, Obstacle> lower_piece(const Node& root, const Piece& piece,
                                         const Materialized& dst,
                                         const MaterializedNodes& materialized) {
  PieceLowering lowering(piece.loops, materialized);
  const std::optional<int> value = lowering.value_of(root, piece.map);
  if (!value) return std::move(lowering.obstacle);
  return lowering.finish(*value, lowering.operand_of(dst, piece.map));
}

}  // namespace restride::plan
