#include "plan/fusion/piece_lowering.h"

#include <algorithm>
#include <utility>

#include "core/numbers/dtype_traits.h"

namespace restride::plan {
namespace {

using Kind = Node::Kind;

/// Beyond this many repeats, a pass of its own costs less. A 5x5 stencil stays below it.
constexpr int kMaxRepeatedValues = 1024;
/// A reduction this short, as over the query heads of a group, is written out term by term.
constexpr int64_t kMaxUnrolledTerms = 8;
/// So is one over all of a model's heads, if its vectors run along kept dimensions.
constexpr int64_t kMaxUnrolledRows = 32;
/// Each may take a loop over the row that computes again what the earlier ones did.
constexpr int kMaxReductions = 8;

/// Every method gives an instruction's number, or nothing once there is an obstacle.
class PieceLowering {
 public:
  using Value = std::optional<int>;

  PieceLowering(const Piece& piece, const Substitutes& substitutes)
      : loops_(piece.loops),
        kept_(piece.loops.size() - piece.reduced),
        materialized_(substitutes.materialized),
        shortened_(substitutes.shortened) {}

  Value value_of(const Node& node, const IndexMap& map) {
    if (const Value value = leaf(node, map)) return value;
    std::vector<int64_t> position = position_of(map);
    auto& known = values_[&node];
    if (const auto found = known.find(position); found != known.end()) return found->second;
    if (!known.empty() && ++repeats_ > kMaxRepeatedValues) return blocked_by_repeats();
    if (known.empty()) visited_.push_back(&node);
    const Value value = compute(node, map);
    if (!value) return value;
    known.emplace(std::move(position), *value);
    return num_reductions_ < kMaxReductions ? value : unless_too_long(node, map, *value);
  }

  Move finish(int value, const Operand& dst) {
    Formula formula = builder_.finish(builder_.cast(value, dst.dtype));
    Move move{loops_, dst, {}, Expr()};
    for (Instruction& instruction : formula) {
      if (instruction.kind != Instruction::Kind::kLoad) continue;
      move.sources.push_back(sources_[instruction.args[0]]);
      instruction.args[0] = static_cast<int>(move.sources.size()) - 1;
    }
    if (std::ranges::count(formula, Instruction::Kind::kReduce, &Instruction::kind) > 0) {
      move.expr = Expr::compute(std::move(formula), loops_.size() - kept_);
      return move;
    }
    for (int k = kept_; k < loops_.size(); ++k) {
      if (dst.strides_bytes[k] == 0) move.shape[k] = 1;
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

  [[gnu::noinline]] Value blocked_by_repeats() {
    return blocked({Obstacle::Kind::kRepeats, most_repeated()});
  }

  [[gnu::noinline]] Value needs_own_pass(const Node* node, std::string_view reason) {
    return blocked({.kind = Obstacle::Kind::kOwnPass, .node = node, .reason = reason});
  }

  Value needs_split(const Node& node, Split split) {
    if (split.loop < kept_ || split.inner_size > 0)
      return blocked({Obstacle::Kind::kBorder, &node, std::move(split)});
    if (reducing_ == nullptr) return needs_own_pass(nullptr, "a border cuts the rows that use it");
    return needs_own_pass(reducing_->operands[0].get(), "a border cuts the rows that reduce it");
  }

  bool varies(const IndexMap& map) const {
    for (int k = kept_; k < loops_.size(); ++k) {
      if (depends_on(map, k)) return true;
    }
    return false;
  }

  [[gnu::noinline]] Value unless_too_long(const Node& node, const IndexMap& map, int value) {
    if (node.kind != Kind::kPointwise || &node == visited_[0] || reducing_ != nullptr ||
        !varies(map)) {
      return value;
    }
    return needs_own_pass(&node, "it ends a long chain of reductions");
  }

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
    auto [found, end] = source_numbers_.equal_range({operand.buffer, operand.offset_bytes});
    while (found != end && sources_[found->second] != operand) ++found;
    if (found == end) {
      found =
          source_numbers_.emplace(std::pair(operand.buffer, operand.offset_bytes), sources_.size());
      sources_.push_back(operand);
    }
    return builder_.load(found->second, operand.dtype);
  }

  Value compute(const Node& node, const IndexMap& map) {
    switch (node.kind) {
      case Kind::kReshape:
      case Kind::kStrided:
        return reshaped(node, map);
      case Kind::kPad:
        return padded(node, map);
      case Kind::kCat:
        return joined(node, map);
      case Kind::kPointwise:
        return applied(node, map);
      case Kind::kReduce:
        return reduced(node, map);
      case Kind::kStored:
        return needs_own_pass(&node, "it is a table, or has partial results");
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
    const Layout positions =
        node.kind == Kind::kStrided ? node.positions : Layout::contiguous(node.shape);
    if (const auto found = materialized_.find(&x); found != materialized_.end()) {
      const Materialized& buffer = found->second;
      return load(operand_of({{buffer.view.buffer, positions}, buffer.dtype}, map));
    }
    if (x.kind == Kind::kStored || x.kind == Kind::kConstant) return value_of(x, {});
    if (node.pushed_down) return value_of(*node.pushed_down, map);
    auto inner = unravel(linearize(map, positions.strides(), positions.offset(), loops_.size()),
                         loops_, x.shape);
    if (auto* split = std::get_if<Split>(&inner)) return needs_split(node, std::move(*split));
    return value_of(x, std::get<IndexMap>(inner));
  }

  /// False, with an obstacle, if the piece reaches across any of the `boundaries`.
  bool stays_between(const Node& node, const Affine& index, std::span<const int64_t> boundaries) {
    const Interval range = index.range(loops_);
    const std::span crossed(std::ranges::upper_bound(boundaries, range.begin),
                            std::ranges::lower_bound(boundaries, range.end));
    if (!crossed.empty()) needs_split(node, split_at(index, loops_, crossed));
    return crossed.empty();
  }

  [[gnu::noinline]] Value padded(const Node& node, IndexMap map) {
    const int64_t size = node.operands[0]->shape[node.dim];
    Affine& index = map[node.dim];
    index.base -= node.start;
    if (size > 0 && !stays_between(node, index, std::array{int64_t{0}, size})) return std::nullopt;
    if (index.base < 0 || index.base >= size)
      return builder_.constant(node.value, node.value_dtype);
    return value_of(*node.operands[0], map);
  }

  [[gnu::noinline]] Value joined(const Node& node, IndexMap map) {
    const std::vector<int64_t>& starts = node.starts;
    Affine& index = map[node.dim];
    if (!stays_between(node, index, starts)) return std::nullopt;
    const auto which = std::ranges::upper_bound(starts, index.base) - starts.begin() - 1;
    index.base -= starts[which];
    return value_of(*node.operands[which], map);
  }

  /// Counts no further than `most`.
  int count_ops(const Node& node, int most) const {
    if (node.view || materialized_.contains(&node)) return 0;
    int count = node.kind == Kind::kPointwise || node.kind == Kind::kCat ? 1 : 0;
    for (size_t i = 0; i < std::min<size_t>(node.operands.size(), 3) && count < most; ++i)
      count += count_ops(*node.operands[i], most - count);
    return count;
  }

  /// Such as an attention mask, which each stage of a softmax would work out for each head.
  [[gnu::noinline]] bool is_worth_a_table(const Node& node, const IndexMap& map) const {
    constexpr int kLeastOps = 6;
    return varies(map) && product(loops_) >= std::max(4 * product(node.shape), 64 * kKiB) &&
           count_ops(node, kLeastOps) >= kLeastOps;
  }

  Value applied(const Node& node, const IndexMap& map) {
    if (is_worth_a_table(node, map))
      return needs_own_pass(&node, "many rows of a reduction share it");
    std::array<int, 3> args{};
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Value value = value_of(*node.operands[i], map);
      if (!value) return value;
      args[i] = builder_.cast(*value, computed_in(node.operands[i]->dtype));
    }
    return builder_.apply(node.op, args, computed_in(node.dtype));
  }

  static Dims reduced_shape(const Node& node) {
    Dims shape;
    for (const int64_t d : node.order)
      shape.push_back(node.operands[0]->shape[static_cast<int>(d)]);
    return shape;
  }

  [[gnu::noinline]] bool suits_unrolling(const Node& node, const IndexMap& map) const {
    const int64_t terms = terms_of(node);
    if (node.is_step || terms > kMaxUnrolledRows) return false;
    if (terms <= kMaxUnrolledTerms) return true;
    if (node.follows_a_reduction) return false;  // which would need the loops for itself
    for (int k = 0; k < loops_.size(); ++k) {
      if (loops_[k] > 1 && !depends_on(map, k)) return false;  // each total is used many times
    }
    return kept_ == loops_.size() && node.shape.back() >= kMaxUnrolledRows;
  }

  [[gnu::noinline]] Value unrolled(const Node& node, IndexMap map) {
    const DType dtype = computed_in(node.dtype);
    Value total;
    for (int64_t i = 0; i < terms_of(node); ++i) {
      const Dims index = restride::unravel(i, reduced_shape(node));
      for (int d = 0; d < index.size(); ++d)
        map[node.order[d]] = {index[d], Dims::filled(loops_.size(), 0)};
      const Value value = value_of(*node.operands[0], map);
      if (!value) return value;
      const int term = builder_.cast(*value, dtype);
      total = total ? builder_.apply(node.op, {*total, term}, dtype) : term;
    }
    return total ? total : builder_.constant({}, dtype);
  }

  /// False, with an obstacle, unless the piece's reduced loops are just what `node` is the same
  /// along, and as long as it needs. Then it is computed once.
  [[gnu::noinline]] bool has_loops_for(const Node& node, const IndexMap& map) {
    Dims same;
    int64_t uses = 1;
    for (int k = 0; k < loops_.size(); ++k) {
      if (depends_on(map, k)) continue;
      same.push_back(k);
      uses *= loops_[k];
    }
    const bool fits = uses == terms_of(node);
    if (kept_ < loops_.size()) {
      if (fits && same.size() == loops_.size() - kept_ && !varies(map)) return true;
    } else if (fits || (same.empty() && loops_.size() < kMaxDims)) {
      blocked({.kind = Obstacle::Kind::kReduction, .node = &node, .loops = same});
      return false;
    }
    needs_own_pass(&node, "it is used along other dimensions than those that it reduces");
    return false;
  }

  [[gnu::noinline]] Value reduced(const Node& node, IndexMap map) {
    if (const auto found = shortened_.find(&node); found != shortened_.end())
      return value_of(*found->second, map);
    if (suits_unrolling(node, map)) return unrolled(node, std::move(map));
    if (!has_loops_for(node, map)) return std::nullopt;
    Affine term{0, Dims::filled(loops_.size(), 0)};
    int64_t step = 1;
    for (int k = loops_.size() - 1; k >= kept_; step *= loops_[k--]) term.steps[k] = step;
    auto inner = unravel(term, loops_, reduced_shape(node));
    if (auto* split = std::get_if<Split>(&inner)) {
      if (split->inner_size > 0) return needs_split(node, std::move(*split));
      return needs_own_pass(&node, "its rows have another shape than its users'");
    }
    for (int d = 0; d < node.order.size(); ++d) map[node.order[d]] = std::get<IndexMap>(inner)[d];
    const Node* const outer = std::exchange(reducing_, &node);
    const Value value = value_of(*node.operands[0], map);
    reducing_ = outer;
    if (!value) return value;
    ++num_reductions_;
    return builder_.reduce(node.op, builder_.cast(*value, computed_in(node.dtype)));
  }

  const Dims& loops_;
  int kept_;
  const decltype(Substitutes::materialized)& materialized_;
  const decltype(Substitutes::shortened)& shortened_;
  const Node* reducing_ = nullptr;  // the reduction whose operand is being followed
  int num_reductions_ = 0;
  std::multimap<std::pair<int, int64_t>, int> source_numbers_;  // by buffer and offset
  FormulaBuilder builder_;
  std::vector<Operand> sources_;
  std::unordered_map<const Node*, std::map<std::vector<int64_t>, int>> values_;
  std::vector<const Node*> visited_;  // users before what they use
  int repeats_ = 0;
};

}  // namespace

int64_t terms_of(const Node& reduction) {
  int64_t terms = 1;
  for (const int64_t d : reduction.order)
    terms *= reduction.operands[0]->shape[static_cast<int>(d)];
  return terms;
}

std::variant<Move, Obstacle> lower_piece(const Node& root, const Piece& piece,
                                         const Materialized& dst, const Substitutes& substitutes) {
  PieceLowering lowering(piece, substitutes);
  const std::optional<int> value = lowering.value_of(root, piece.map);
  if (!value) return std::move(lowering.obstacle);
  return lowering.finish(*value, lowering.operand_of(dst, piece.map));
}

}  // namespace restride::plan
