#include "binding/runtime/interop/numpy_arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

#include <array>
#include <bit>

#include "core/numbers/dtype_traits.h"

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

/// One array's allocator. It frees the array's memory only when its own capsule goes.
class LateFree {
 public:
  /// The capsule of an array that owns its memory. Borrowed.
  static nb::handle install(PyArrayObject* array) {
    PyObject*& capsule = reinterpret_cast<PyArrayObject_fields*>(array)->mem_handler;
    if (capsule == nullptr) return {};  // NumPy refuses to free such memory
    if (handler_in(capsule).allocator.free != release) {
      auto* const self = new LateFree(capsule, PyArray_DATA(array));
      Py_SETREF(capsule, own(PyCapsule_New(&self->handler_, kCapsule, destroy)).release().ptr());
    }
    return capsule;
  }

 private:
  static constexpr const char* kCapsule = "mem_handler";

  LateFree(nb::handle capsule, void* data)
      : their_capsule_(nb::borrow(capsule)),
        handler_(handler_in(capsule)),
        theirs_(std::exchange(handler_.allocator,
                              {this, allocate, allocate_zeros, reallocate, release})),
        data_(data) {}

  static PyDataMem_Handler& handler_in(nb::handle capsule) {
    return *static_cast<PyDataMem_Handler*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
  }
  static void* allocate(void* context, size_t bytes) {
    const PyDataMemAllocator& theirs = static_cast<LateFree*>(context)->theirs_;
    return theirs.malloc(theirs.ctx, bytes);
  }
  static void* allocate_zeros(void* context, size_t count, size_t size) {
    const PyDataMemAllocator& theirs = static_cast<LateFree*>(context)->theirs_;
    return theirs.calloc(theirs.ctx, count, size);
  }
  static void* reallocate(void* context, void* data, size_t bytes) {
    auto& self = *static_cast<LateFree*>(context);
    void* const moved = self.theirs_.realloc(self.theirs_.ctx, data, bytes);
    if (data == self.data_ && moved != nullptr) self.data_ = moved;
    return moved;
  }
  static void release(void* context, void* data, size_t bytes) {
    auto& self = *static_cast<LateFree*>(context);
    if (data == self.data_) {
      self.released_bytes_ = bytes;
    } else {
      self.theirs_.free(self.theirs_.ctx, data, bytes);
    }
  }
  static void destroy(PyObject* capsule) {
    const std::unique_ptr<LateFree> self(static_cast<LateFree*>(handler_in(capsule).allocator.ctx));
    if (const std::optional<size_t> bytes = self->released_bytes_)
      self->theirs_.free(self->theirs_.ctx, self->data_, *bytes);
  }

  nb::object their_capsule_;
  PyDataMem_Handler handler_;
  PyDataMemAllocator theirs_;
  void* data_;
  std::optional<size_t> released_bytes_;
};

/// NumPy refuses to resize an array that has a weak reference, even by force. Nothing makes it
/// refuse `__setstate__`, so the memory's source is held too.
std::shared_ptr<void> hold_in_place(PyArrayObject* owner) {
  const nb::handle object(reinterpret_cast<PyObject*>(owner));
  const nb::handle source =
      PyArray_CHKFLAGS(owner, NPY_ARRAY_OWNDATA) ? LateFree::install(owner) : PyArray_BASE(owner);
  return hold(nb::make_tuple(object, nb::weakref(object), source ? source : nb::none()));
}

/// `resize(refcheck=False)` and `__setstate__` give an array other memory, whoever else holds it.
class NumpyMemory final : public runtime::ForeignMemory {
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
    return hold_in_place(owner_);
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
  WrapOptions options{.strides = shape, .read_only = !PyArray_ISWRITEABLE(array)};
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
  } else if (needs_holding(keep, tensor)) {
    tensor.storage()->owner = hold_in_place(owner_of(array));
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
