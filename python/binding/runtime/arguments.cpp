#include "binding/runtime/arguments.h"

namespace restride::python {

int64_t to_int(std::string_view op, std::string_view what, nb::handle value) {
  if (PyIndex_Check(value.ptr()) == 0) wrong_type(op, what, value, "an integer");
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (result == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  RESTRIDE_CHECK(overflow == 0, "{}: {} has the value {}; it must fit in 64 bits", op, what,
                 nb::str(value).c_str());
  return result;
}

nb::tuple to_items(std::string_view op, std::string_view what, nb::handle values) {
  if (PyUnicode_Check(values.ptr()) != 0 ||
      (Py_TYPE(values.ptr())->tp_iter == nullptr && PySequence_Check(values.ptr()) == 0)) {
    wrong_type(op, what, values, "a list or a tuple");
  }
  // A tuple of our own keeps the items alive while the GIL is released.
  return nb::borrow<nb::tuple>(own(PySequence_Tuple(values.ptr())));
}

std::vector<int64_t> to_ints(std::string_view op, std::string_view what, nb::handle values) {
  const nb::tuple items = to_items(op, what, values);
  std::vector<int64_t> result;
  result.reserve(items.size());
  for (const nb::handle item : items) result.push_back(to_int(op, what, item));
  return result;
}

Dims to_dims(std::string_view op, std::string_view what, nb::handle values) {
  if (PyIndex_Check(values.ptr()) != 0 && PySequence_Check(values.ptr()) == 0)
    return {to_int(op, what, values)};
  const nb::tuple items = to_items(op, what, values);
  RESTRIDE_CHECK(items.size() <= kMaxDims, "{}: {} has {} dimensions; a tensor has at most {}", op,
                 what, items.size(), kMaxDims);
  Dims dims;
  for (const nb::handle item : items) dims.push_back(to_int(op, what, item));
  return dims;
}

Dims spread_dims(std::string_view op, const nb::args& args) {
  return to_dims(op, "a size or dimension",
                 args.size() == 1 ? nb::handle(args[0]) : nb::handle(args));
}

DType to_dtype(nb::handle value) {
  // A NumPy scalar type prints as a class; every other kind of dtype prints as its name.
  const nb::str text = value.is_type() ? nb::str(nb::module_::import_("numpy").attr("dtype")(value))
                                       : nb::str(value);
  std::string_view name = text.c_str();
  if (name.starts_with("torch.")) name.remove_prefix(name.find('.') + 1);
  return parse_dtype(name);
}

Device to_device(nb::handle value) {
  const nb::str text(value);
  if (PyLong_CheckExact(value.ptr()) == 0) return parse_device(text.c_str());
  return parse_device(
      fmt::format("{}:{}", to_string(runtime::Runtime::accelerator()), text.c_str()));
}

std::optional<Device> to_optional_device(nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(to_device(value));
}

Reduction to_reduction(std::string_view op, nb::handle value) {
  if (nb::isinstance<nb::str>(value)) return parse_reduce_op(nb::str(value).c_str());
  if (!nb::isinstance<Reduction>(value)) wrong_type(op, "op", value, "a name or an rs.premul_sum");
  return nb::cast<Reduction>(value);
}

Scalar to_scalar(std::string_view op, nb::handle value) {
  PyObject* const object = value.ptr();
  if (PyFloat_Check(object) != 0) return PyFloat_AsDouble(object);
  if (PyComplex_Check(object) != 0) {
    return std::complex<double>(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
  }
  if (PyLong_Check(object) == 0) {
    if (!nb::hasattr(value, "item")) wrong_type(op, "the value", value, "a number");
    const nb::object item = value.attr("item")();
    if (nb::hasattr(item, "item")) wrong_type(op, "the value", value, "a number");
    return to_scalar(op, item);
  }
  if (int64_t number = 0; nb::try_cast(value, number)) return number;
  if (uint64_t number = 0; nb::try_cast(value, number)) return number;
  const double number = PyLong_AsDouble(object);
  if (PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  fail("{}: the value is outside the range of every dtype", op);
}

DimsResult to_tuple(const Dims& dims) {
  nb::list items;
  for (const int64_t value : dims) items.append(value);
  return nb::tuple(items);
}

}  // namespace restride::python
