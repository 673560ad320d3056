#pragma once

// Python operands for the ops that run at once on tensors and are recorded on traced values.

#include <vector>

#include "binding/runtime/interop/interop.h"
#include "binding/runtime/python.h"
#include "restride/ops/math.h"

namespace restride::python {

bool has_traced(const nb::tuple& objects);

/// A Traced, a number, or a tensor that the trace keeps.
Argument to_traced_argument(std::string_view op, nb::handle object);
std::vector<Argument> to_traced_arguments(std::string_view op, const nb::tuple& objects);
/// `result`, or else `out`, a Traced, once that has been written.
nb::object give_traced(std::string_view op, const Traced& result, nb::handle out);

/// The operators, and the ops as methods, for Tensor or Traced.
void bind_math_methods(nb::handle type);

}  // namespace restride::python
