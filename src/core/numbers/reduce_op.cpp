#include "restride/core/reduce_op.h"

#include <array>

#include "core/check.h"
#include "core/numbers/dtype_traits.h"
#include "core/text.h"

namespace restride {
namespace {

constexpr std::array<std::string_view, 8> kReduceOpNames = {"sum", "avg",  "product", "min",
                                                            "max", "band", "bor",     "bxor"};

}  // namespace

std::string_view to_string(ReduceOp op) { return kReduceOpNames[static_cast<size_t>(op)]; }

ReduceOp parse_reduce_op(std::string_view name) {
  return parse_choice<ReduceOp>("reduction", name, kReduceOpNames);
}

void check_reduction(std::string_view op, Reduction reduction, DType dtype) {
  const std::string_view name = reduction.factor() ? "premul_sum" : to_string(reduction.op());
  const auto refuse = [&](std::string_view rule) {
    fail("{}: cannot take the {} of {}; {}", op, name, to_string(dtype), rule);
  };
  if (is_complex(dtype)) {
    if (reduction.op() != ReduceOp::kSum && reduction.op() != ReduceOp::kAvg) {
      refuse("complex tensors reduce with sum, avg and premul_sum only");
    }
  } else if (is_floating(dtype)) {
    if (is_bitwise(reduction.op())) {
      refuse("bitwise reductions need an integer or bool dtype");
    }
  } else if (reduction.op() == ReduceOp::kAvg || reduction.factor()) {
    refuse(fmt::format("{} needs a floating or complex dtype", name));
  }
}

}  // namespace restride
