#pragma once

// A move in the one form that GPU kernels know: outputs assigned from a formula of inputs.

#include <optional>
#include <span>
#include <vector>

#include "plan/move/loop_nest.h"

namespace restride::gpu {

/// Addresses matter to a launch table only modulo this, the size of a memory sector.
inline constexpr int64_t kSectorBytes = 32;

/// The vectors that fit in a thread's registers.
inline constexpr size_t kMostInputsAtOnce = 16;

/// Each buffer's address modulo kSectorBytes.
using Residues = std::span<const uint8_t>;

struct Reducer {
  ReduceOp op;
  bool multiplies;
  bool divides;

  friend auto operator<=>(const Reducer&, const Reducer&) = default;
};

/// What a reduction keeps its total in. Bools are 0 or 1 there.
DType accumulator_of(DType dtype);
/// The op that gives the same on such totals.
ReduceOp accumulating_op(ReduceOp op, DType dtype);
/// For one that is not bitwise.
Pointwise pointwise_of(ReduceOp op);

/// What one thread computes: a move, or several that read the same elements.
/// Unless it has reduced dimensions, all outputs have the same dtype and strides. Copies, fills and
/// casts are formulas too. That of a reduction of sources has its factor and its divisor.
struct Assignment : plan::LoopNest {
  std::optional<Reducer> reducer{};
  /// It is so small a part of its plan that it goes element by element, which compiles faster.
  bool is_minor = false;
  /// No body is compiled for it.
  bool is_interpreted = false;
  /// It is interpreted, a line at a time. See Options::line_elements.
  bool goes_by_lines = false;

  static Assignment of(const plan::Move& move);

  /// A copy or a fill, which goes by the size of an element alone.
  bool is_plain() const { return formula.size() == 1 && outputs.size() == 1 && !reducer; }
  int64_t output_bytes() const { return itemsize(outputs[0].dtype); }
  std::vector<ElementBytes> constants() const;
  /// Narrows dimension `d` to `range`.
  Assignment sliced(int d, Interval range) const;
  /// Whether an input has few distinct elements, as a table that all heads share.
  bool is_repeated(const plan::Operand& input) const;
};

/// The dtype that stands for all of that size in copies and fills.
DType plain_dtype(int64_t size_bytes);

/// The largest power of two, up to kSectorBytes, that divides `bits`.
int64_t alignment_of(int64_t bits);
/// The same for the start of each of an operand's rows, and for each of its elements.
int64_t row_alignment(const plan::Operand& operand, Residues residues);
bool has_aligned_elements(const plan::Operand& operand, Residues residues);

/// Joins formulas that read the same box, as RoPE's halves do, so that it is loaded once.
std::vector<Assignment> join_readers(std::vector<Assignment> assignments, Residues residues);

}  // namespace restride::gpu
