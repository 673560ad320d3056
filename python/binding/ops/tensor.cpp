#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <utility>

#include "binding/ops/math_ops.h"
#include "binding/ops/views.h"
#include "binding/runtime/arguments.h"
#include "binding/runtime/interop/dlpack.h"
#include "binding/runtime/interop/interop.h"
#include "binding/runtime/interop/numpy_arrays.h"
#include "core/numbers/dtype_traits.h"
#include "restride/ops/ops.h"
#include "restride/runtime/stream.h"
#include "runtime/interop/framework.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

bool names_dtype(nb::handle value) {
  const nb::str text(value);
  const std::string_view name = text.c_str();
  return value.is_type() || find_dtype(name) ||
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
  if (tensor.device() != Device()) tensor = without_gil([&] { return runtime::take_over(tensor); });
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
  type.def("reshape", reshaped, "A view in another shape if there can be one, and else a copy.")
      .def(
          "as_strided",
          [](const Tensor& t, IntsArg shape, IntsArg strides, std::optional<int64_t> offset) {
            return t.as_strided(to_dims("as_strided", "the shape", shape),
                                to_dims("as_strided", "the strides", strides), offset);
          },
          "shape"_a, "strides"_a, "offset"_a = nb::none(),
          "A view with these strides and this offset, in elements.");
}

void bind_exports(nb::class_<Tensor>& type) {
  type.def(
          "numpy", [](const Tensor& t)->Returned<"numpy.typing.NDArray[typing.Any]"> {
            return to_numpy(in_place("numpy", expose_to_host("numpy", t)));
          },
          "A view of a cpu tensor, and a read-only copy of any other.")
      .def("item", item, "The only element as a Python number. It waits for the device.")
      .def("__bool__", [](const Tensor& t) { return nb::bool_(item(t)); })
      .def("__array__", to_array, "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack__", to_dlpack_capsule, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](const Tensor& t) { return to_dlpack_device(t.device()); });
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor> type(module, "Tensor", nb::is_final(), "A typed, strided view of memory.");
  type.def_prop_ro("nbytes", &Tensor::nbytes, "The number of elements times their size.")
      .def_prop_ro("read_only", &Tensor::read_only,
                   "Whether it views memory that must not be written.")
      .def("is_contiguous", &Tensor::is_contiguous,
           "Whether the elements are in row-major order, without gaps.")
      .def(
          "data_ptr", [](const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data_ptr()); },
          "The address of the first element.")
      .def(
          "__setitem__",
          [](const Tensor& t, nb::handle key, nb::handle value) {
            is_tensor(value) ? copy_from(index(t, key), value, false)
                             : fill_with(index(t, key), value);
          },
          "key"_a.none(), "value"_a)
      .def(
          "fill_",
          [](nb::pointer_and_handle<Tensor> self, nb::handle value) -> SelfResult {
            fill_with(*self.p, value);
            return nb::borrow(self.h);
          },
          "value"_a, "Sets every element to a number, and returns this tensor.")
      .def(
          "copy_",
          [](nb::pointer_and_handle<Tensor> self, nb::handle src, bool non_blocking) -> SelfResult {
            copy_from(*self.p, src, non_blocking);
            return nb::borrow(self.h);
          },
          "src"_a, "non_blocking"_a = false,
          "Copies src, broadcast and cast, into this tensor and returns it.")
      .def("clone", clone, "A copy in new memory on the same device.")
      .def("to", to, "device"_a = nb::none(), "non_blocking"_a = false, nb::kw_only(),
           "dtype"_a = nb::none(),
           "The tensor on a device or in a dtype. It copies only if either changes.")
      .def(
          "resize_",
          [](nb::pointer_and_handle<Tensor> self, const nb::args& shape) -> SelfResult {
            *self.p = resized(*self.p, shape);
            return nb::borrow(self.h);
          },
          "Changes the shape in place, with more memory if that needs it.")
      .def("is_pinned", &Tensor::is_pinned,
           "Whether it is in host memory that devices can copy without blocking.")
      .def("record_stream", &Tensor::record_stream, "stream"_a,
           "Keeps its memory from reuse, once freed, until that stream's work is done.");
  bind_views(type);
  bind_exports(type);
  bind_math_methods(type);

  module.def("asarray", as_tensor, "x"_a, "device"_a = nb::none(),
             "Views x as an rs.Tensor, without a copy.");
  module.def(
      "empty",
      [](IntsArg shape, nb::handle dtype, nb::handle device, bool pinned) {
        const NewTensor wanted("empty", shape, dtype, device);
        const ReleaseGil released(0);
        return empty(wanted.shape, wanted.dtype, wanted.device, pinned);
      },
      "shape"_a, "dtype"_a = "float32", "device"_a = "cpu", "pinned"_a = false,
      "A row-major tensor with whatever its memory held.");
  module.def(
      "empty_strided",
      [](IntsArg shape, IntsArg strides, nb::handle dtype, nb::handle device, bool pinned) {
        const NewTensor wanted("empty_strided", shape, dtype, device);
        const Dims steps = to_dims("empty_strided", "the strides", strides);
        const ReleaseGil released(0);
        return empty_strided(wanted.shape, steps, wanted.dtype, wanted.device, pinned);
      },
      "shape"_a, "strides"_a, "dtype"_a = "float32", "device"_a = "cpu", "pinned"_a = false,
      "A tensor with these strides, in elements, and whatever its memory held.");
  module.def(
      "zeros",
      [](IntsArg shape, nb::handle dtype, nb::handle device, bool pinned) {
        const NewTensor wanted("zeros", shape, dtype, device);
        const ReleaseGil released;
        return zeros(wanted.shape, wanted.dtype, wanted.device, pinned);
      },
      "shape"_a, "dtype"_a = "float32", "device"_a = "cpu", "pinned"_a = false,
      "A row-major tensor of zeros.");
}

}  // namespace restride::python
