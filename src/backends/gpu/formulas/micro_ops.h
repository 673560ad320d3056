#pragma once

// For platforms that compile nothing at run time. Casts, reductions and formulas are then
// *micro-ops* in the table, which one kernel interprets.

#include <array>

#include "backends/gpu/kernels/table.h"
#include "restride/core/dtype.h"
#include "restride/core/pointwise.h"

namespace restride::gpu {

/// The most values that an interpreted formula can keep at a time.
inline constexpr int kNumRegisters = 32;
/// If no value is wider than 4 bytes; else there is one.
inline constexpr int kInterpretedLanes = 4;
/// The vectors that a micro-op handles at a time.
inline constexpr int kInterpretedUnroll = 4;

struct alignas(8) MicroOp {
  enum class Kind : uint8_t {
    kLoad,        // operand `index`, or for kCurrentSource that of a reduction
    kStore,       // to output `index`
    kNextSource,  // goes to micro-op `index` if a reduction has no more
    kJump,
    kAccumulate,  // as kPointwise, but only the lanes that have a term
    kNextTerms,   // goes back to micro-op `index` if a row has more
    kCombine,     // the lanes of the result, which all get the total; it spoils operand 1
    kEnd,
    kConstant,
    kCast,
    kPointwise,
    kScale,  // a complex number's parts by a real one
    kAnd,
    kOr,
    kXor,
  };

  static constexpr uint32_t kCurrentSource = ~uint32_t{0};

  Kind kind = Kind::kEnd;
  Pointwise op = Pointwise::kNeg;
  /// Of the operands, a condition apart, or of what is loaded.
  DType dtype = DType::kUInt8;
  uint8_t size_bytes = 0;
  DType cast_to = DType::kUInt8;
  Access access = Access::kStrided;
  /// Registers. The result may be an operand's.
  uint8_t result = 0;
  std::array<uint8_t, 3> operands{};
  uint32_t index = 0;
  std::array<uint32_t, 4> value{};
};

/// Which precompiled kernel reads a table.
struct FixedKernel {
  /// Of the elements that it copies and fills, or 0 if it interprets. By lines, one kernel copies
  /// all sizes, and this is the least.
  int plain_bytes = 0;
  bool has_tiles = false;
  bool has_fp64 = false;
  bool goes_by_lines = false;
};

/// An interpreter's bodies: that of a ReductionJob, the untiled ones, and the tiled ones.
inline constexpr uint32_t kInterpretedTeam = 0;
constexpr uint32_t interpreted_body(bool is_tiled, int lanes) {
  return (is_tiled ? 3 : 1) + (lanes == 1 ? 1 : 0);
}

}  // namespace restride::gpu
