#pragma once

// The move, to which every op comes down: a box of a destination, filled from boxes of sources.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/box.h"
#include "core/numbers/element.h"
#include "plan/move/formula.h"
#include "restride/core/dtype.h"
#include "restride/core/layout.h"
#include "restride/core/reduce_op.h"

namespace restride::plan {

/// A strided box inside one of a plan's buffers. Offsets count from the buffer's first element, so
/// one plan serves every tensor with the same strides.
struct Operand {
  int buffer = 0;
  DType dtype = DType::kUInt8;
  int64_t offset_bytes = 0;
  Dims strides_bytes;

  /// The box of `layout` that begins at index `start`, or at its first element.
  static Operand of(int buffer, DType dtype, const Layout& layout, const Dims& start = {});

  friend bool operator==(const Operand&, const Operand&) = default;
};

/// What a move computes from its sources.
struct Expr {
  enum class Kind : uint8_t {
    kCopy,     // one source, cast if the dtypes differ
    kFill,     // no source
    kReduce,   // sources of one dtype, each multiplied, combined in order, then divided
    kFormula,  // any sources
  };

  Kind kind = Kind::kCopy;
  ReduceOp op = ReduceOp::kSum;  // never kAvg: that is a sum with a divisor
  int64_t divisor = 1;
  double factor = 1;
  ElementBytes value{};
  std::shared_ptr<const Formula> formula{};
  /// How many of the move's last dimensions the formula's reductions are over. If it gives one
  /// value for all of those, the destination may have strides of 0 there.
  int reduced_dims = 0;

  static Expr compute(Formula formula, int reduced_dims = 0) {
    return {.kind = Kind::kFormula,
            .formula = std::make_shared<const Formula>(std::move(formula)),
            .reduced_dims = reduced_dims};
  }
  static Expr fill(const ElementBytes& value) { return {.kind = Kind::kFill, .value = value}; }
  static Expr reduce(ReduceOp op, int64_t divisor = 1, double factor = 1) {
    return {.kind = Kind::kReduce,
            .op = op == ReduceOp::kAvg ? ReduceOp::kSum : op,
            .divisor = divisor,
            .factor = factor};
  }
  /// What users mean by `reduction` over `count` tensors.
  static Expr over(int64_t count, Reduction reduction) {
    return reduce(reduction.op(), reduction.op() == ReduceOp::kAvg ? count : 1,
                  reduction.factor().value_or(1));
  }

  /// Equal for equal expressions, also where a factor is NaN. It leaves a formula out.
  std::array<int64_t, 5> words() const;

  friend bool operator==(const Expr&, const Expr&) = default;
};

/// One destination box, written from ordered source boxes of the same shape.
struct Move {
  Dims shape;
  Operand dst;
  std::vector<Operand> sources;
  Expr expr;

  /// A copy that keeps every bit.
  bool is_plain_copy() const {
    return expr.kind == Expr::Kind::kCopy && sources[0].dtype == dst.dtype;
  }
};

/// Rewrites a move that is not empty with the fewest dimensions (at least one), ordered by falling,
/// positive destination strides. A (2, 3, 4) box of contiguous tensors becomes (24,).
/// With reductions, the kept and the reduced dimensions stay apart, one of each at least, and are
/// ordered by the leading source's strides.
void canonicalize(Move& move);

/// The move's, with 1 for the reduced dimensions that the destination lacks.
Dims written_shape(const Move& move);

/// The one with the most distinct bytes, or the destination if there is none.
const Operand& leading_source(const Move& move);

/// Whether a move with reductions goes through memory along its kept dimensions, as a sum of a
/// matrix's rows does. It is canonical.
bool reduces_columns(const Move& move);

/// The dimensions by rising distance in memory. Those that only repeat come last.
std::vector<int> nearest_first(const Dims& strides);

/// The part of a move within `range` along dimension `d`.
Move sliced(Move move, int d, Interval range);

/// The bytes of a box, counting a broadcast element once.
int64_t distinct_bytes(const Dims& shape, const Operand& operand);

/// Moves with equal keys write equal values, with equal strides.
std::vector<int64_t> value_key(const Move& move);

/// "copy", "fill", a reduction, or a formula's ops.
std::string action_of(const Move& move);
std::string to_string(const Move& move);

}  // namespace restride::plan
