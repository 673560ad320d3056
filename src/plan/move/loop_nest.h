#pragma once

// Moves over one box that a backend computes together, so that it reads and computes once what they
// share: a norm's result, its residual and its scale.

#include <vector>

#include "core/function_ref.h"
#include "plan/move/plan.h"

namespace restride::plan {

/// Worth keeping, and not computing again.
bool is_costly(const Instruction& instruction);

struct LoopNest {
  Dims shape;
  /// As in Expr.
  int reduced_dims = 0;
  /// See `reduces_columns`.
  bool is_columnar = false;
  std::vector<Operand> outputs{};
  std::vector<Operand> inputs{};
  Formula formula{};
  /// The instruction that gives each output.
  std::vector<int> results{};

  /// A canonical formula, copy or cast. The inputs are the sources that it loads.
  static LoopNest of(const Move& move);

  int kept_dims() const { return shape.size() - reduced_dims; }
  /// The elements that each reduction combines.
  int64_t terms() const;
  /// Whether an operand changes along the reduced dimensions.
  bool varies(const Operand& operand) const;
  /// It then computes what `other` does too, and nothing twice.
  void absorb(const LoopNest& other);
  /// Narrows dimension `d` to `range`.
  void slice(int d, Interval range);
};

/// When the values of a nest with reductions are computed. Each *stage* is a loop over the reduced
/// dimensions, and the reductions that it feeds are known from the next on. A softmax has three:
/// for the maximum, for the sum, and for the result.
struct Stages {
  /// The two functions say whether an input or an output varies. The lists outlive this.
  Stages(const Formula& of, std::span<const int> giving, FunctionRef<bool(int)> input_varies,
         FunctionRef<bool(int)> output_varies);
  explicit Stages(const LoopNest& nest);

  /// The varying values that the loop of a stage has to compute.
  std::vector<bool> needed_in(int stage) const;

  const Formula& formula;
  std::span<const int> results;
  /// For each value: whether it changes along the reduced dimensions, and the first stage that can
  /// compute it.
  std::vector<bool> varies;
  std::vector<int> first_stage;
  /// By stage.
  std::vector<std::vector<int>> reductions;
  /// The outputs that vary. The last stage stores them, so that one may overwrite an input.
  std::vector<int> varying_outputs;
  std::vector<int> reduced_outputs;

  int count() const { return static_cast<int>(reductions.size()); }
};

struct NestedPlan {
  std::vector<LoopNest> nests;
  std::vector<Move> others;
};

/// Every move with reductions is in a nest, and so are the moves that read what such a nest does.
/// With `joins_costly`, so are moves without reductions that share a transcendental op.
NestedPlan find_nests(const Plan& plan, bool joins_costly);

}  // namespace restride::plan
