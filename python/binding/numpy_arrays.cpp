#include "numpy_arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/arrayobject.h>

#include <array>
#include <bit>

#include "core/dtype_traits.h"

namespace restride::python {
namespace {

void load_numpy_api() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

/// Borrowed, and kept for the life of the process.
PyArray_Descr* descriptor_of(DType dtype) {
  static std::array<PyObject*, kNumDTypes> known{};
  PyObject*& descriptor = known[static_cast<size_t>(dtype)];
  if (descriptor == nullptr) {
    const bool is_extra = is_minifloat(dtype) && dtype != DType::kFloat16;
    const nb::object type =
        nb::module_::import_(is_extra ? "ml_dtypes" : "numpy")
            .attr(dtype == DType::kBool ? nb::str("bool_") : to_python(to_string(dtype)));
    descriptor = nb::module_::import_("numpy").attr("dtype")(type).release().ptr();
  }
  return reinterpret_cast<PyArray_Descr*>(descriptor);
}

DType dtype_of(std::string_view op, PyArray_Descr* descriptor) {
  // By type number, which ml_dtypes' types get when they register.
  static std::array<std::optional<DType>, NPY_USERDEF + 64> known;
  const auto number = static_cast<size_t>(descriptor->type_num);
  const bool native = PyArray_ISNBO(descriptor->byteorder);
  if (native && number < known.size()) {
    if (const std::optional<DType> dtype = known[number]) return *dtype;
  }
  const nb::str name(nb::handle(reinterpret_cast<PyObject*>(descriptor)));
  for (int i = 0; i < kNumDTypes && native; ++i) {
    const auto dtype = static_cast<DType>(i);
    if (to_string(dtype) != name.c_str()) continue;
    if (number < known.size()) known[number] = dtype;
    return dtype;
  }
  fail("{}: NumPy dtype {} is not supported{}", op, name.c_str(),
       native ? "" : "; the byte order must be the machine's");
}

/// The array at the end of a chain of views. A write-back copy has a base, but is no view of it.
PyArrayObject* owner_of(PyArrayObject* array) {
  while (!PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA) && PyArray_BASE(array) != nullptr &&
         PyArray_Check(PyArray_BASE(array))) {
    array = reinterpret_cast<PyArrayObject*>(PyArray_BASE(array));
  }
  return array;
}

/// NumPy refuses to resize an array that has a weak reference, even by force.
std::shared_ptr<void> hold_at_its_size(PyArrayObject* owner) {
  const nb::handle object(reinterpret_cast<PyObject*>(owner));
  return hold(nb::make_tuple(object, nb::weakref(object)));
}

/// `resize(refcheck=False)` and `__setstate__` give an array other memory, whoever else holds it.
class NumpyMemory final : public ForeignMemory {
 public:
  explicit NumpyMemory(PyArrayObject* array)
      : owner_(owner_of(array)),
        held_owner_(hold(reinterpret_cast<PyObject*>(owner_))),
        data_(PyArray_DATA(owner_)),
        size_bytes_(PyArray_NBYTES(owner_)) {}

  bool is_intact() const override {
    return PyArray_DATA(owner_) == data_ && PyArray_NBYTES(owner_) >= size_bytes_;
  }

  std::shared_ptr<void> keep_in_place() const override {
    const AcquireGil acquired;
    return hold_at_its_size(owner_);
  }

 private:
  PyArrayObject* owner_;
  std::shared_ptr<void> held_owner_;
  void* data_;
  int64_t size_bytes_;
};

}  // namespace

bool is_numpy(nb::handle object) {
  if (PyArray_API == nullptr) {
    if (!loaded_module("numpy")) return false;
    load_numpy_api();
  }
  return PyArray_Check(object.ptr());
}

Tensor from_numpy(std::string_view op, nb::handle object, Keep keep) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const DType dtype = dtype_of(op, PyArray_DESCR(array));
  const int ndim = PyArray_NDIM(array);
  RESTRIDE_CHECK(ndim <= kMaxDims, "{}: the array has {} dimensions; the limit is {}", op, ndim,
                 kMaxDims);
  const Dims shape(std::span<const int64_t>(PyArray_DIMS(array), ndim));
  WrapOptions options{.strides = shape,
                      .owner = keep == Keep::kHeld ? hold_at_its_size(owner_of(array)) : nullptr,
                      .read_only = !PyArray_ISWRITEABLE(array)};
  const int64_t size = itemsize(dtype);
  for (int d = 0; d < ndim; ++d) {
    const int64_t stride = PyArray_STRIDE(array, d);
    RESTRIDE_CHECK(
        (stride & (size - 1)) == 0 || shape[d] <= 1,
        "{}: the array has a stride of {} bytes; it must be a multiple of the item size, {}", op,
        stride, size);
    (*options.strides)[d] = stride >> std::countr_zero(static_cast<uint64_t>(size));
  }
  Tensor tensor = Tensor::wrap(PyArray_DATA(array), shape, dtype, std::move(options));
  if (keep == Keep::kWatched) {
    const auto memory = std::make_shared<NumpyMemory>(array);
    tensor.storage()->owner = memory;
    tensor.storage()->foreign = memory.get();
  }
  return tensor;
}

nb::object to_numpy(const Tensor& tensor) {
  load_numpy_api();
  Dims strides = tensor.strides();
  for (int64_t& stride : strides) stride *= itemsize(tensor.dtype());
  nb::object base = nb::cast(tensor, nb::rv_policy::copy);
  PyArray_Descr* descriptor = descriptor_of(tensor.dtype());
  Py_INCREF(descriptor);
  nb::object array = own(PyArray_NewFromDescr(
      &PyArray_Type, descriptor, tensor.ndim(), tensor.shape().begin(), strides.begin(),
      tensor.data_ptr(), tensor.read_only() ? 0 : NPY_ARRAY_WRITEABLE, nullptr));
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), base.release().ptr()) <
      0)
    throw nb::python_error();
  return array;
}

}  // namespace restride::python
