#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <utility>

#include "arguments.h"
#include "dlpack.h"
#include "interop.h"
#include "math_ops.h"
#include "numpy_arrays.h"
#include "restride/ops/ops.h"
#include "restride/runtime/stream.h"
#include "runtime/lender.h"
#include "views.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

bool names_dtype(nb::handle value) {
  const nb::str text(value);
  const std::string_view name = text.c_str();
  return value.is_type() ||
         std::ranges::any_of(std::array{"bool", "int", "float", "complex"}, [&](const char* kind) {
           return name.find(kind) != std::string_view::npos;
         });
}

// These take their tensor by value: another thread may resize the object once the GIL is released.
// NOLINTBEGIN(performance-unnecessary-value-param)

void fill_with(Tensor tensor, nb::handle value) {
  const Scalar scalar = to_scalar("fill", value);
  const ReleaseGil released(tensor.numel());
  fill(tensor, scalar);
}

void copy_from(Tensor tensor, nb::handle value, bool non_blocking) {
  const Tensor source = to_tensor("copy", value, Use::kRead);
  const ReleaseGil released(tensor.numel());
  copy(tensor, source, non_blocking);
}

Tensor clone(Tensor tensor) {
  const ReleaseGil released(tensor.numel());
  return tensor.clone();
}

Tensor to(Tensor tensor, nb::handle device_name, bool non_blocking, nb::handle dtype_name) {
  if (dtype_name.is_none() && names_dtype(device_name))
    dtype_name = std::exchange(device_name, nb::none());
  const Device device = to_optional_device(device_name).value_or(tensor.device());
  const DType dtype = dtype_name.is_none() ? tensor.dtype() : to_dtype(dtype_name);
  const ReleaseGil released(dtype == tensor.dtype() ? 0 : tensor.numel());
  return tensor.to(dtype).to(device, non_blocking);
}

Tensor reshaped(Tensor tensor, const nb::args& shape) {
  const Dims dims = spread_dims("reshape", shape);
  const ReleaseGil released(tensor.is_contiguous() ? 0 : tensor.numel());
  return reshape(tensor, dims);
}

Tensor resized(Tensor tensor, const nb::args& shape) {
  const Dims dims = spread_dims("resize_", shape);
  const ReleaseGil released(tensor.numel());
  return tensor.resize_(dims);
}

// NOLINTEND(performance-unnecessary-value-param)

nb::object to_array(const Tensor& tensor, nb::handle dtype, nb::handle copy) {
  RESTRIDE_CHECK(tensor.device() == Device() || !copy.is(Py_False),
                 "__array__: the tensor is on {}; NumPy cannot have it without a copy",
                 to_string(tensor.device()));
  const auto numpy = nb::module_::import_("numpy");
  const nb::object view = to_numpy(in_place("__array__", expose_to_host("__array__", tensor)));
  return copy.is_none() ? numpy.attr("asarray")(view, dtype)
                        : numpy.attr("array")(view, dtype, "copy"_a = copy);
}

nb::object item(const Tensor& tensor) {
  RESTRIDE_CHECK(
      tensor.numel() == 1,
      "item: the tensor has shape {}; only one of a single element has a value or a truth",
      to_string(tensor.shape()));
  return to_numpy(expose_to_host("item", tensor)).attr("item")();
}

Tensor as_tensor(nb::handle x, nb::handle device) {
  const nb::object array =
      is_tensor(x) ? nb::borrow(x) : nb::module_::import_("numpy").attr("asarray")(x);
  Tensor tensor = to_tensor("asarray", array, Use::kKeep);
  if (tensor.device() != Device()) tensor = without_gil([&] { return take_over(tensor); });
  return device.is_none() ? tensor : to(tensor, device, /*non_blocking=*/false, nb::none());
}

struct NewTensor {
  NewTensor(std::string_view op, nb::handle sizes, nb::handle type, nb::handle place)
      : shape(to_dims(op, "the shape", sizes)), dtype(to_dtype(type)), device(to_device(place)) {}

  Dims shape;
  DType dtype;
  Device device;
};

void bind_views(nb::class_<Tensor>& type) {
  bind_shared_views(type);
  type.def("view", [](const Tensor& t,
                      const nb::args& shape) { return t.view(spread_dims("view", shape)); })
      .def("reshape", reshaped)
      .def(
          "as_strided",
          [](const Tensor& t, nb::handle shape, nb::handle strides, std::optional<int64_t> offset) {
            return t.as_strided(to_dims("as_strided", "the shape", shape),
                                to_dims("as_strided", "the strides", strides), offset);
          },
          "shape"_a, "strides"_a, "offset"_a = nb::none())
      .def("view_as_real", view_as_real)
      .def("view_as_complex", view_as_complex);
}

void bind_exports(nb::class_<Tensor>& type) {
  type.def(
          "numpy",
          [](const Tensor& t) { return to_numpy(in_place("numpy", expose_to_host("numpy", t))); },
          "A view of a cpu tensor, and a read-only copy of any other.")
      .def("item", item)
      .def("__bool__", [](const Tensor& t) { return nb::bool_(item(t)); })
      .def("__array__", to_array, "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack__", to_dlpack_capsule, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](const Tensor& t) { return to_dlpack_device(t.device()); });
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor> type(module, "Tensor", nb::is_final(), "A typed, strided view of memory.");
  type.def_prop_ro(
          "strides", [](const Tensor& t) { return to_tuple(t.strides()); }, "In elements.")
      .def_prop_ro("nbytes", &Tensor::nbytes)
      .def_prop_ro("read_only", &Tensor::read_only)
      .def("is_contiguous", &Tensor::is_contiguous)
      .def("data_ptr", [](const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data_ptr()); })
      .def(
          "__setitem__",
          [](const Tensor& t, nb::handle key, nb::handle value) {
            is_tensor(value) ? copy_from(index(t, key), value, false)
                             : fill_with(index(t, key), value);
          },
          "key"_a.none(), "value"_a)
      .def(
          "fill_",
          [](nb::pointer_and_handle<Tensor> self, nb::handle value) {
            fill_with(*self.p, value);
            return nb::borrow(self.h);
          },
          "value"_a)
      .def(
          "copy_",
          [](nb::pointer_and_handle<Tensor> self, nb::handle src, bool non_blocking) {
            copy_from(*self.p, src, non_blocking);
            return nb::borrow(self.h);
          },
          "src"_a, "non_blocking"_a = false)
      .def("clone", clone)
      .def("to", to, "device"_a = nb::none(), "non_blocking"_a = false, nb::kw_only(),
           "dtype"_a = nb::none())
      .def("resize_",
           [](nb::pointer_and_handle<Tensor> self, const nb::args& shape) {
             *self.p = resized(*self.p, shape);
             return nb::borrow(self.h);
           })
      .def("is_pinned", &Tensor::is_pinned)
      .def("record_stream", &Tensor::record_stream, "stream"_a);
  bind_views(type);
  bind_exports(type);
  bind_math_methods(type);

  module.def("asarray", as_tensor, "x"_a, "device"_a = nb::none(),
             "Views x as an rs.Tensor, without a copy.");
  module.def(
      "empty",
      [](nb::handle shape, nb::handle dtype, nb::handle device, bool pinned) {
        const NewTensor wanted("empty", shape, dtype, device);
        const ReleaseGil released(0);
        return empty(wanted.shape, wanted.dtype, wanted.device, pinned);
      },
      "shape"_a, "dtype"_a = "float32", "device"_a = "cpu", "pinned"_a = false,
      "A row-major tensor with whatever its memory held.");
  module.def(
      "empty_strided",
      [](nb::handle shape, nb::handle strides, nb::handle dtype, nb::handle device, bool pinned) {
        const NewTensor wanted("empty_strided", shape, dtype, device);
        const Dims steps = to_dims("empty_strided", "the strides", strides);
        const ReleaseGil released(0);
        return empty_strided(wanted.shape, steps, wanted.dtype, wanted.device, pinned);
      },
      "shape"_a, "strides"_a, "dtype"_a = "float32", "device"_a = "cpu", "pinned"_a = false,
      "The same with the given strides, in elements.");
  module.def(
      "zeros",
      [](nb::handle shape, nb::handle dtype, nb::handle device, bool pinned) {
        const NewTensor wanted("zeros", shape, dtype, device);
        const ReleaseGil released;
        return zeros(wanted.shape, wanted.dtype, wanted.device, pinned);
      },
      "shape"_a, "dtype"_a = "float32", "device"_a = "cpu", "pinned"_a = false,
      "A row-major tensor of zeros.");
}

}  // namespace restride::python
