#pragma once

// Formulas: what a move computes from its sources for each element.

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/numbers/element.h"
#include "core/numbers/pointwise_traits.h"

namespace restride::plan {

/// One value of a formula, from earlier ones. A pointwise op's operands have one dtype, a condition
/// apart, which is neither bool nor a float below 32 bits; the op is not one that is rewritten.
struct Instruction {
  enum class Kind : uint8_t {
    kLoad,
    kConstant,
    kCast,
    kPointwise,
    /// Combines an operand over the move's reduced dimensions, in any order, by kAdd, kMinimum or
    /// kMaximum. The second operand is that op's identity. The dtype is float32, or has 8 bytes.
    kReduce,
  };

  Kind kind = Kind::kConstant;
  Pointwise op = Pointwise::kNeg;
  DType dtype = DType::kUInt8;
  /// Earlier instructions; for a load, the move's source.
  std::array<int, 3> args{};
  ElementBytes value{};

  /// The earlier instructions that it uses.
  std::span<const int> operands() const;

  friend auto operator<=>(const Instruction&, const Instruction&) = default;
};

/// The last instruction is the result, in the destination's dtype.
using Formula = std::vector<Instruction>;

/// What leaves a value as it is under kAdd, kMinimum or kMaximum.
ElementBytes identity_of(Pointwise op, DType dtype);

/// Only what the value `result` needs.
Formula pruned(const Formula& all, int result);

/// Counts the ops: "2 mul, sub".
std::string summarize(const Formula& formula);

/// Builds a formula in which no value is computed twice. Values are instruction numbers.
class FormulaBuilder {
 public:
  int load(int source, DType dtype);
  int constant(const ElementBytes& value, DType dtype);
  int cast(int value, DType dtype);
  int apply(Pointwise op, std::array<int, 3> args, DType dtype);
  /// `value` is real. The result has its dtype.
  int reduce(Pointwise op, int value);

  DType dtype_of(int value) const { return all_[value].dtype; }
  Formula finish(int result) const { return pruned(all_, result); }

 private:
  int add(const Instruction& instruction);
  bool is_negation(int value) const;
  int number(double value, DType dtype) { return constant(encode_element(dtype, value), dtype); }
  int rewrite(Pointwise op, int a, int b);
  std::optional<int> simple_power(int base, int exponent);

  Formula all_;
  std::map<Instruction, int> numbers_;
};

}  // namespace restride::plan
