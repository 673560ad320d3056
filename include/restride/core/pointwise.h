#pragma once

#include <cstdint>
#include <string_view>

#include "restride/core/export.h"

namespace restride {

// clang-format off
enum class Pointwise : uint8_t {
  kNeg, kAbs, kExp, kLog, kSqrt, kRsqrt, kSin, kCos, kTanh, kSigmoid,  // of one operand
  kAdd, kSub, kMul, kDiv, kMinimum, kMaximum, kEq, kNe, kLt, kLe, kGt, kGe,  // of two
  kWhere,  // of a condition and two more
};
// clang-format on

/// PyTorch's name, such as "rsqrt".
RESTRIDE_API std::string_view to_string(Pointwise op);

}  // namespace restride
