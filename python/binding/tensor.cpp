#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "arguments.h"
#include "dlpack.h"
#include "interop.h"
#include "numpy_arrays.h"
#include "restride/ops/ops.h"

namespace restride::python {
namespace {

using nb::literals::operator""_a;

/// Takes both f(2, 3) and f((2, 3)).
Dims spread_dims(std::string_view op, const nb::args& args) {
  return to_dims(op, "a size or dimension",
                 args.size() == 1 ? nb::handle(args[0]) : nb::handle(args));
}

Tensor index(Tensor tensor, nb::handle key) {
  const nb::tuple items =
      nb::isinstance<nb::tuple>(key) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  int consumed = 0;
  int ellipses = 0;
  for (const nb::handle item : items) {
    if (!item.is_none()) ++(item.is(Py_Ellipsis) ? ellipses : consumed);
  }
  if (consumed > tensor.ndim() || ellipses > 1) {
    fail<IndexError>(
        "index: {} does not suit {} dimensions; give at most one index each, and one '...'",
        nb::repr(key).c_str(), tensor.ndim());
  }
  const int skipped = tensor.ndim() - consumed;
  int dim = 0;
  for (const nb::handle item : items) {
    if (item.is_none()) {
      tensor = tensor.unsqueeze(dim++);
    } else if (item.is(Py_Ellipsis)) {
      dim += skipped;
    } else if (PySlice_Check(item.ptr()) != 0) {
      Py_ssize_t start = 0;
      Py_ssize_t stop = 0;
      Py_ssize_t step = 0;
      if (PySlice_Unpack(item.ptr(), &start, &stop, &step) < 0) throw nb::python_error();
      tensor = tensor.slice(dim++, start, stop, step);
    } else if (PyBool_Check(item.ptr()) != 0 || PySequence_Check(item.ptr()) != 0) {
      wrong_type("index", "an index", item, "an integer, a slice, None or '...'");
    } else {
      tensor = tensor.select(dim, to_int("index", "an index", item));
    }
  }
  return tensor;
}

void fill_with(const Tensor& tensor, nb::handle value) {
  const Scalar scalar = to_scalar("fill", value);
  const ReleaseGil released(tensor.numel());
  fill(tensor, scalar);
}

void copy_from(const Tensor& tensor, nb::handle value) {
  const Tensor source = to_tensor("copy", value, Use::kRead);
  const ReleaseGil released(tensor.numel());
  copy(tensor, source);
}

Tensor clone(const Tensor& tensor) {
  const ReleaseGil released(tensor.numel());
  return contiguous(tensor);
}

Tensor to(const Tensor& tensor, nb::handle device_name) {
  const Device device = to_device(device_name);
  if (device == tensor.device()) return tensor;
  const ReleaseGil released(tensor.numel());
  Tensor result = empty(tensor.shape(), tensor.dtype(), device);
  copy(result, tensor);
  return result;
}

Tensor as_tensor(nb::handle x, nb::handle device) {
  const nb::object array =
      is_tensor(x) ? nb::borrow(x) : nb::module_::import_("numpy").attr("asarray")(x);
  const Tensor tensor = to_tensor("asarray", array, Use::kKeep);
  return device.is_none() ? tensor : to(tensor, device);
}

void bind_views(nb::class_<Tensor>& type) {
  type.def("__getitem__", index, "key"_a.none())
      .def_prop_ro("T",
                   [](const Tensor& t) {
                     Dims reversed;
                     for (int d = t.ndim() - 1; d >= 0; --d) reversed.push_back(d);
                     return t.permute(reversed);
                   })
      .def("transpose", &Tensor::transpose, "dim0"_a, "dim1"_a)
      .def("permute", [](const Tensor& t,
                         const nb::args& dims) { return t.permute(spread_dims("permute", dims)); })
      .def("expand", [](const Tensor& t,
                        const nb::args& shape) { return t.expand(spread_dims("expand", shape)); })
      .def("flip",
           [](const Tensor& t, const nb::args& dims) { return t.flip(spread_dims("flip", dims)); })
      .def("view", [](const Tensor& t,
                      const nb::args& shape) { return t.view(spread_dims("view", shape)); })
      .def("reshape",
           [](const Tensor& t, const nb::args& shape) {
             const Dims dims = spread_dims("reshape", shape);
             const ReleaseGil released(t.is_contiguous() ? 0 : t.numel());
             return reshape(t, dims);
           })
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
  type.def("numpy", to_numpy)
      .def(
          "__array__",
          [](const Tensor& t, nb::handle dtype, nb::handle copy) {
            const auto numpy = nb::module_::import_("numpy");
            return copy.is_none() ? numpy.attr("asarray")(to_numpy(t), dtype)
                                  : numpy.attr("array")(to_numpy(t), dtype, "copy"_a = copy);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack__", to_dlpack_capsule, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__", [](const Tensor&) { return nb::make_tuple(dlpack::kCpu, 0); });
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor> type(module, "Tensor", nb::is_final(), "A typed, strided view of memory.");
  type.def_prop_ro("shape", [](const Tensor& t) { return to_tuple(t.shape()); })
      .def_prop_ro(
          "strides", [](const Tensor& t) { return to_tuple(t.strides()); }, "In elements.")
      .def_prop_ro("ndim", &Tensor::ndim)
      .def_prop_ro("nbytes", &Tensor::nbytes)
      .def_prop_ro("dtype", [](const Tensor& t) { return to_string(t.dtype()); })
      .def_prop_ro("device", [](const Tensor& t) { return to_string(t.device()); })
      .def_prop_ro("read_only", &Tensor::read_only)
      .def("numel", &Tensor::numel)
      .def("is_contiguous", &Tensor::is_contiguous)
      .def("data_ptr", [](const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data_ptr()); })
      .def("__len__",
           [](const Tensor& t) {
             if (t.ndim() == 0) throw nb::type_error("len: the tensor has no dimensions");
             return t.shape()[0];
           })
      .def("__repr__",
           [](const Tensor& t) {
             return fmt::format("Tensor(shape={}, dtype='{}', device='{}')", to_string(t.shape()),
                                to_string(t.dtype()), to_string(t.device()));
           })
      .def(
          "__setitem__",
          [](const Tensor& t, nb::handle key, nb::handle value) {
            (is_tensor(value) ? copy_from : fill_with)(index(t, key), value);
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
          [](nb::pointer_and_handle<Tensor> self, nb::handle src, bool /*non_blocking*/) {
            copy_from(*self.p, src);
            return nb::borrow(self.h);
          },
          "src"_a, "non_blocking"_a = false)
      .def("clone", clone)
      .def(
          "to",
          [](const Tensor& t, nb::handle device, bool /*non_blocking*/) { return to(t, device); },
          "device"_a, "non_blocking"_a = false);
  bind_views(type);
  bind_exports(type);

  module.def("asarray", as_tensor, "x"_a, "device"_a = nb::none(),
             "Views x as an rs.Tensor, without a copy.");
  module.def(
      "empty",
      [](nb::handle shape, nb::handle dtype, nb::handle device) {
        return empty(to_dims("empty", "the shape", shape), to_dtype(dtype), to_device(device));
      },
      "shape"_a, "dtype"_a = "float32", "device"_a = "cpu",
      "A row-major tensor with whatever its memory held.");
  module.def(
      "zeros",
      [](nb::handle shape, nb::handle dtype, nb::handle device) {
        const Dims dims = to_dims("zeros", "the shape", shape);
        const DType type_of_elements = to_dtype(dtype);
        const Device place = to_device(device);
        const ReleaseGil released;
        return zeros(dims, type_of_elements, place);
      },
      "shape"_a, "dtype"_a = "float32", "device"_a = "cpu", "A row-major tensor of zeros.");
}

}  // namespace restride::python
