#pragma once

// Python values as C++ arguments. `op` and `what` name the call and the argument in errors.

#include <vector>

#include "binding/runtime/python.h"
#include "restride/core/dims.h"
#include "restride/core/dtype.h"
#include "restride/core/reduce_op.h"
#include "restride/core/scalar.h"
#include "restride/runtime/device.h"

namespace restride::python {

int64_t to_int(std::string_view op, std::string_view what, nb::handle value);
/// The items of any iterable.
nb::tuple to_items(std::string_view op, std::string_view what, nb::handle values);
std::vector<int64_t> to_ints(std::string_view op, std::string_view what, nb::handle values);
/// One integer or several.
Dims to_dims(std::string_view op, std::string_view what, nb::handle values);
/// Takes both f(2, 3) and f((2, 3)).
Dims spread_dims(std::string_view op, const nb::args& args);
/// A name, or a NumPy or PyTorch dtype.
DType to_dtype(nb::handle value);
/// A name, anything that prints as one, or an index of the accelerator.
Device to_device(nb::handle value);
std::optional<Device> to_optional_device(nb::handle value);
/// A name, or a premul_sum.
Reduction to_reduction(std::string_view op, nb::handle value);
Scalar to_scalar(std::string_view op, nb::handle value);

DimsResult to_tuple(const Dims& dims);

}  // namespace restride::python
