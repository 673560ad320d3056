#include "plan/move/loop_nest.h"

#include <algorithm>
#include <map>
#include <optional>

#include "plan/move/vector_width.h"

namespace restride::plan {
namespace {

/// More would not fit in a GPU thread's registers.
constexpr size_t kMostNestOutputs = 8;
constexpr size_t kMostNestInputs = 16;

/// The same move over `shape`, if each of its dimensions is a product of neighbours there.
std::optional<Move> refined(Move move, const Dims& shape) {
  if (product(move.shape) != product(shape)) return std::nullopt;
  const auto refine = [&](Operand& operand) {
    const std::optional<Layout> layout = Layout(move.shape, operand.strides_bytes).reshape(shape);
    if (layout) operand.strides_bytes = layout->strides();
    for (int d = 0; layout && d < shape.size(); ++d) {
      if (shape[d] == 1) operand.strides_bytes[d] = 0;
    }
    return layout.has_value();
  };
  if (!refine(move.dst) || !std::ranges::all_of(move.sources, refine)) return std::nullopt;
  move.shape = shape;
  return move;
}

/// The same for a columnar nest, whose last kept dimension is the innermost in memory.
std::optional<Move> fitted_to(const Move& move, const LoopNest& nest) {
  if (!nest.is_columnar) return refined(move, nest.shape);
  const int inner = nest.kept_dims() - 1;
  Dims in_memory = nest.shape;
  std::rotate(in_memory.begin() + inner, in_memory.begin() + inner + 1, in_memory.end());
  std::optional<Move> fitted = refined(move, in_memory);
  if (!fitted) return fitted;
  const auto reorder = [&](Dims& dims) {
    std::rotate(dims.begin() + inner, dims.end() - 1, dims.end());
  };
  reorder(fitted->shape);
  reorder(fitted->dst.strides_bytes);
  for (Operand& source : fitted->sources) reorder(source.strides_bytes);
  return fitted;
}

bool has_consecutive_rows(const Move& move) {
  return inner_access(move.shape, move.dst) == InnerAccess::kConsecutive &&
         std::ranges::none_of(move.sources, [&](const Operand& source) {
           return inner_access(move.shape, source) == InnerAccess::kStrided;
         });
}

int64_t count_costly(const Formula& formula) { return std::ranges::count_if(formula, is_costly); }

/// One that repeats, as RoPE's cosines do for each head, is computed once in a sweep's tile.
bool has_only_distinct_costly_values(const Move& move) {
  std::vector<bool> is_distinct;
  for (const Instruction& instruction : *move.expr.formula) {
    bool differs = false;
    if (instruction.kind == Instruction::Kind::kLoad) {
      const Operand& source = move.sources[instruction.args[0]];
      differs =
          2 * distinct_bytes(move.shape, source) > product(move.shape) * itemsize(source.dtype);
    }
    for (const int operand : instruction.operands()) differs = differs || is_distinct[operand];
    if (is_costly(instruction) && !differs) return false;
    is_distinct.push_back(differs);
  }
  return true;
}

/// Finds the nests that a move could join by the large sources that they have in common.
class NestFinder {
 public:
  void add(const Move& move) {
    for (const Operand& source : move.sources) {
      if (distinct_bytes(move.shape, source) / itemsize(source.dtype) * 8 > product(move.shape))
        readers_[{source.buffer, source.offset_bytes}].push_back(nests.size());
    }
    nests.push_back(LoopNest::of(move));
  }

  bool join(const Move& move) {
    constexpr size_t kMostTried = 4;
    for (const Operand& source : move.sources) {
      const auto found = readers_.find({source.buffer, source.offset_bytes});
      if (found == readers_.end()) continue;
      const std::span<const size_t> numbers = found->second;
      for (const size_t number : numbers.last(std::min(numbers.size(), kMostTried))) {
        if (join(nests[number], move)) return true;
      }
    }
    return false;
  }

  std::vector<LoopNest> nests;

 private:
  static bool join(LoopNest& nest, const Move& move) {
    const bool reduces = move.expr.reduced_dims > 0;
    if (reduces && (move.shape != nest.shape || move.expr.reduced_dims != nest.reduced_dims))
      return false;
    const std::optional<Move> fitted = reduces ? move : fitted_to(move, nest);
    if (!fitted) return false;
    const LoopNest other = LoopNest::of(*fitted);
    // A transposing move is better off in tiles.
    const int inner = (nest.is_columnar ? nest.kept_dims() : nest.shape.size()) - 1;
    if (!reduces && fitted->dst.strides_bytes[inner] != itemsize(fitted->dst.dtype)) return false;
    LoopNest both = nest;
    both.absorb(other);
    const bool shares =
        nest.reduced_dims > 0
            ? both.inputs.size() < nest.inputs.size() + other.inputs.size()
            : count_costly(both.formula) < count_costly(nest.formula) + count_costly(other.formula);
    if (!shares || both.outputs.size() > kMostNestOutputs || both.inputs.size() > kMostNestInputs)
      return false;
    nest = std::move(both);
    return true;
  }

  std::map<std::pair<int, int64_t>, std::vector<size_t>> readers_;
};

}  // namespace

bool is_costly(const Instruction& instruction) {
  return instruction.kind == Instruction::Kind::kPointwise &&
         traits_of(instruction.op).is_transcendental;
}

LoopNest LoopNest::of(const Move& move) {
  LoopNest nest{.shape = move.shape,
                .reduced_dims = move.expr.reduced_dims,
                .is_columnar = move.expr.reduced_dims > 0 && reduces_columns(move),
                .outputs = {move.dst}};
  if (move.expr.formula) {
    nest.formula = *move.expr.formula;
  } else {
    FormulaBuilder builder;
    nest.formula =
        builder.finish(builder.cast(builder.load(0, move.sources[0].dtype), move.dst.dtype));
  }
  for (Instruction& instruction : nest.formula) {
    if (instruction.kind != Instruction::Kind::kLoad) continue;
    nest.inputs.push_back(move.sources[instruction.args[0]]);
    instruction.args[0] = static_cast<int>(nest.inputs.size()) - 1;
  }
  nest.results = {static_cast<int>(nest.formula.size()) - 1};
  return nest;
}

int64_t LoopNest::terms() const {
  return product(Dims(std::span(shape.begin() + kept_dims(), shape.end())));
}

bool LoopNest::varies(const Operand& operand) const {
  return std::any_of(operand.strides_bytes.begin() + kept_dims(), operand.strides_bytes.end(),
                     [](int64_t stride) { return stride != 0; });
}

void LoopNest::absorb(const LoopNest& other) {
  std::map<Instruction, int> numbers;
  for (int i = 0; i < std::ssize(formula); ++i) numbers.emplace(formula[i], i);
  std::vector<int> renumbered;
  for (Instruction instruction : other.formula) {
    for (size_t a = 0; a < instruction.operands().size(); ++a) {
      instruction.args[a] = renumbered[instruction.args[a]];
    }
    if (instruction.kind == Instruction::Kind::kLoad) {
      const Operand& input = other.inputs[instruction.args[0]];
      instruction.args[0] = static_cast<int>(std::ranges::find(inputs, input) - inputs.begin());
      if (instruction.args[0] == std::ssize(inputs)) inputs.push_back(input);
    }
    const auto [entry, added] = numbers.emplace(instruction, formula.size());
    if (added) formula.push_back(instruction);
    renumbered.push_back(entry->second);
  }
  outputs.push_back(other.outputs[0]);
  results.push_back(renumbered[other.results[0]]);
}

void LoopNest::slice(int d, Interval range) {
  shape[d] = range.size();
  for (std::vector<Operand>* operands : {&outputs, &inputs}) {
    for (Operand& operand : *operands)
      operand.offset_bytes += range.begin * operand.strides_bytes[d];
  }
}

Stages::Stages(const LoopNest& nest)
    : Stages(
          nest.formula, nest.results, [&](int i) { return nest.varies(nest.inputs[i]); },
          [&](int i) { return nest.varies(nest.outputs[i]); }) {}

Stages::Stages(const Formula& of, std::span<const int> giving, FunctionRef<bool(int)> input_varies,
               FunctionRef<bool(int)> output_varies)
    : formula(of), results(giving), reductions(1) {
  for (const Instruction& instruction : formula) {
    bool changes =
        instruction.kind == Instruction::Kind::kLoad && input_varies(instruction.args[0]);
    int stage = 0;
    for (const int operand : instruction.operands()) {
      changes = changes || varies[operand];
      stage = std::max(stage, first_stage[operand]);
    }
    const bool reduces = instruction.kind == Instruction::Kind::kReduce;
    if (reduces) {
      reductions.resize(std::max(count(), stage + 1));
      reductions[stage].push_back(static_cast<int>(varies.size()));
    }
    varies.push_back(changes && !reduces);
    first_stage.push_back(stage + (reduces ? 1 : 0));
  }
  for (int i = 0; i < std::ssize(results); ++i) {
    const bool changes = output_varies(i);
    (changes ? varying_outputs : reduced_outputs).push_back(i);
    if (changes) reductions.resize(std::max(count(), first_stage[results[i]] + 1));
  }
}

std::vector<bool> Stages::needed_in(int stage) const {
  std::vector<bool> needed(varies.size());
  for (const int reduction : reductions[stage]) needed[formula[reduction].args[0]] = true;
  if (stage == count() - 1) {
    for (const int output : varying_outputs) needed[results[output]] = true;
  }
  for (size_t i = needed.size(); i-- > 0;) {
    needed[i] = needed[i] && varies[i];
    if (!needed[i]) continue;
    for (const int operand : formula[i].operands()) needed[operand] = true;
  }
  return needed;
}

NestedPlan find_nests(const Plan& plan, bool joins_costly) {
  NestFinder finder;
  for (const Move& move : plan.moves()) {
    if (move.expr.reduced_dims > 0 && !finder.join(move)) finder.add(move);
  }
  NestedPlan nested;
  std::map<size_t, const Move*> founders;
  for (const Move& move : plan.moves()) {
    if (move.expr.reduced_dims > 0) continue;
    const bool computes = move.expr.formula || move.expr.kind == Expr::Kind::kCopy;
    if (computes && finder.join(move)) continue;
    if (joins_costly && move.expr.formula && count_costly(*move.expr.formula) > 0 &&
        has_consecutive_rows(move) && has_only_distinct_costly_values(move)) {
      founders.emplace(finder.nests.size(), &move);
      finder.add(move);
    } else {
      nested.others.push_back(move);
    }
  }
  for (size_t i = 0; i < finder.nests.size(); ++i) {
    if (founders.contains(i) && finder.nests[i].outputs.size() == 1) {
      nested.others.push_back(*founders[i]);
    } else {
      nested.nests.push_back(std::move(finder.nests[i]));
    }
  }
  return nested;
}

}  // namespace restride::plan
