#pragma once

// The properties and views that Tensor and Traced have in common.

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "binding/ops/math_ops.h"
#include "binding/runtime/arguments.h"

namespace restride::python {

template <TensorLike T>
T index(T tensor, nb::handle key) {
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
    } else if (is_traced(item)) {
      fail("fuse: indexing by a tensor is data-dependent; use where() for a mask");
    } else if (PyBool_Check(item.ptr()) != 0 || PySequence_Check(item.ptr()) != 0) {
      wrong_type("index", "an index", item, "an integer, a slice, None or '...'");
    } else {
      tensor = tensor.select(dim, to_int("index", "an index", item));
    }
  }
  return tensor;
}

template <TensorLike T>
Returned<"tuple[typing_extensions.Self, ...]", nb::tuple> split_into_tuple(
    const T& x, const std::vector<int64_t>& sizes, int64_t dim) {
  nb::list pieces;
  for (T& piece : split(x, sizes, dim)) pieces.append(std::move(piece));
  return nb::tuple(pieces);
}

template <TensorLike T>
void bind_shared_views(nb::class_<T>& type) {
  using nb::literals::operator""_a;
  type.def_prop_ro(
          "shape", [](const T& t) { return to_tuple(t.shape()); }, "The size of each dimension.")
      .def_prop_ro(
          "strides", [](const T& t) { return to_tuple(t.strides()); },
          "How many elements apart the neighbours along each dimension are.")
      .def_prop_ro("ndim", &T::ndim, "The number of dimensions.")
      .def_prop_ro(
          "dtype", [](const T& t) { return to_string(t.dtype()); },
          "The name of the elements' type, such as 'bfloat16'.")
      .def_prop_ro(
          "device", [](const T& t) { return to_string(t.device()); },
          "Where its memory is, such as 'cpu' or 'cuda:0'.")
      .def(
          "numel", [](const T& t) { return product(t.shape()); }, "The number of elements.")
      .def("__len__",
           [](const T& t) {
             if (t.ndim() == 0) throw nb::type_error("len: the tensor has no dimensions");
             return t.shape()[0];
           })
      .def("__repr__",
           [](const T& t) {
             return fmt::format("{}(shape={}, dtype='{}', device='{}')",
                                std::same_as<T, Tensor> ? "Tensor" : "Traced", to_string(t.shape()),
                                to_string(t.dtype()), to_string(t.device()));
           })
      .def("__getitem__", index<T>, "key"_a.none())
      .def_prop_ro(
          "T",
          [](const T& t) {
            Dims reversed;
            for (int d = t.ndim() - 1; d >= 0; --d) reversed.push_back(d);
            return t.permute(reversed);
          },
          "A view with the dimensions in reverse order.")
      .def(
          "view",
          [](const T& t, const nb::args& shape) { return t.view(spread_dims("view", shape)); },
          "The same memory in another shape. It raises if that needs a copy.")
      .def(
          "view_as_real", [](const T& t) { return view_as_real(t); },
          "A complex tensor as reals, with a last dimension of 2.")
      .def(
          "view_as_complex", [](const T& t) { return view_as_complex(t); },
          "Reals whose last dimension is 2, as complex numbers.")
      .def("transpose", &T::transpose, "dim0"_a, "dim1"_a, "A view with two dimensions swapped.")
      .def("unsqueeze", &T::unsqueeze, "dim"_a, "A view with a new dimension of size 1.")
      .def(
          "permute",
          [](const T& t, const nb::args& dims) { return t.permute(spread_dims("permute", dims)); },
          "A view whose dimension i is dimension dims[i].")
      .def(
          "expand",
          [](const T& t, const nb::args& shape) { return t.expand(spread_dims("expand", shape)); },
          "A view that repeats dimensions of size 1, with a stride of 0.")
      .def(
          "flip",
          [](const T& t, const nb::args& dims) { return t.flip(spread_dims("flip", dims)); },
          "A view with the given dimensions reversed.")
      .def(
          "split",
          [](const T& t, IntsArg sizes, int64_t dim) {
            return split_into_tuple(
                t,
                PySequence_Check(sizes.ptr()) != 0
                    ? to_ints("split", "the sizes", sizes)
                    : detail::split_sizes(t.shape(), to_int("split", "the size", sizes), dim),
                dim);
          },
          "split_size"_a, "dim"_a = 0, "Views along dim, of one size or of each size in a list.")
      .def(
          "chunk",
          [](const T& t, int64_t chunks, int64_t dim) {
            return split_into_tuple(t, detail::chunk_sizes(t.shape(), chunks, dim), dim);
          },
          "chunks"_a, "dim"_a = 0,
          "At most so many views of one size along dim, and a smaller last one.");
}

}  // namespace restride::python
