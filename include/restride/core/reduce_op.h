#pragma once

#include <cstdint>
#include <string_view>

#include "restride/core/export.h"

namespace restride {

enum class ReduceOp : uint8_t { kSum, kAvg, kProduct, kMin, kMax, kBand, kBor, kBxor };

/// "sum", "avg", "product", "min", "max", "band", "bor" or "bxor".
RESTRIDE_API std::string_view to_string(ReduceOp op);
RESTRIDE_API ReduceOp parse_reduce_op(std::string_view name);

}  // namespace restride
