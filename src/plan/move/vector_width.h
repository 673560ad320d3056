#pragma once

// How many elements of each operand one aligned load or store can move. It looks at one canonical
// move with real addresses, so no path through a graph can be missed, offsets and resizes have
// already been composed, and a bad operand holds back no other.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "plan/move/move.h"

namespace restride::plan {

enum class InnerAccess : uint8_t { kConsecutive, kBroadcast, kStrided };

/// How an operand's elements follow each other along the last dimension of `shape`.
InnerAccess inner_access(const Dims& shape, const Operand& operand);

enum class WidthLimit : uint8_t {
  kVectorSize,  // nothing: it is the widest there is
  kBroadcast,   // one element serves the whole row
  kInnerStride,
  kRunLength,
  kAddress,
  kOuterStride,
};

std::string_view to_string(WidthLimit limit);

struct OperandWidth {
  int64_t elements = 1;
  WidthLimit limit = WidthLimit::kVectorSize;

  /// Only its alignment is in the way, so a kernel can load whole vectors and shift them.
  bool can_shift() const {
    return limit == WidthLimit::kAddress || limit == WidthLimit::kOuterStride;
  }
};

struct MoveWidths {
  /// Of each row, the elements that go one by one before and after the vectors. They align the
  /// stores first: 1001 floats from 4 bytes past a boundary are 3, then 996, then 2.
  int64_t head = 0;
  int64_t tail = 0;
  /// The destination, then the sources.
  std::vector<OperandWidth> operands;
};

/// `addresses` has the first element of each of the plan's buffers.
MoveWidths analyze_widths(const Move& move, std::span<const int64_t> addresses,
                          int64_t vector_bytes = 16);

}  // namespace restride::plan
