#include "restride/core/reduce_op.h"

#include <array>

#include "core/check.h"
#include "core/dtype_traits.h"
#include "core/text.h"

namespace restride {
namespace {

constexpr std::array<std::string_view, 8> kNames = {"sum", "avg",  "product", "min",
                                                    "max", "band", "bor",     "bxor"};

}  // namespace

std::string_view to_string(ReduceOp op) { return kNames[static_cast<size_t>(op)]; }

ReduceOp parse_reduce_op(std::string_view name) {
  const std::string wanted = to_lower(name);
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == wanted) return static_cast<ReduceOp>(i);
  }
  fail("reduction {} is not one of sum, avg, product, min, max, band, bor, bxor", quote(name));
}

void check_reduction(std::string_view op, ReduceOp reduction, DType dtype) {
  const auto refuse = [&](std::string_view rule) {
    fail("{}: cannot take the {} of {}; {}", op, to_string(reduction), to_string(dtype), rule);
  };
  if (is_complex(dtype)) {
    if (reduction != ReduceOp::kSum && reduction != ReduceOp::kAvg) {
      refuse("complex tensors reduce with sum and avg only");
    }
  } else if (is_floating(dtype)) {
    if (reduction >= ReduceOp::kBand) refuse("bitwise reductions need an integer or bool dtype");
  } else if (reduction == ReduceOp::kAvg) {
    refuse("avg needs a floating or complex dtype");
  }
}

}  // namespace restride
