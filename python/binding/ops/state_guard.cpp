// Checks, before each call of a fused function, that all it can reach is as it was when it was
// traced. restride/_fuse/state.py writes the steps. They compare structure and not identity, so
// they keep no module or tensor alive, and all layers of one class pass the same guard.

#include <algorithm>
#include <bit>
#include <vector>

#include "binding/runtime/python.h"

namespace restride::python {
namespace {

/// How a step gets its object from an earlier step's. What is absent is the guard's `missing`.
enum class Fetch : uint8_t { kItem, kEntry, kAttribute, kKey };
enum class Test : uint8_t {
  kSame,    // the expected object, or an equal number or string
  kType,    // of that type
  kTensor,  // the same, and the guard gives it back
  kLength,  // these two are of the earlier step's own object
  kKeys,
  kAlias,  // the object of the step with that number
};

bool is_same(nb::handle a, nb::handle b) {
  if (a.is(b)) return true;
  if (!a.type().is(b.type())) return false;
  if (PyFloat_CheckExact(a.ptr())) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a.ptr())) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b.ptr()));
  }
  if (PyLong_CheckExact(a.ptr()) || PyUnicode_CheckExact(a.ptr())) return a.equal(b);
  // Other values, such as a device, are made anew all the time. The text tells 0j from -0j.
  return !PyCallable_Check(a.ptr()) && !PyModule_Check(a.ptr()) && !PyDict_Check(a.ptr()) &&
         a.equal(b) && nb::repr(a).equal(nb::repr(b));
}

bool has_keys(nb::handle container, nb::handle expected) {
  const Py_ssize_t count = PyTuple_GET_SIZE(expected.ptr());
  if (PyObject_Length(container.ptr()) != count) return false;
  if (count == 0) return true;
  if (PyDict_CheckExact(container.ptr())) {
    PyObject* key = nullptr;
    for (Py_ssize_t i = 0, place = 0; PyDict_Next(container.ptr(), &place, &key, nullptr) != 0;
         ++i) {
      if (!is_same(key, PyTuple_GET_ITEM(expected.ptr(), i))) return false;
    }
    return true;
  }
  const nb::tuple keys(container);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!is_same(keys[i], PyTuple_GET_ITEM(expected.ptr(), i))) return false;
  }
  return true;
}

class StateGuard {
 public:
  /// Each step is (parent, fetch, key, test, expected). Number 0 is the root, and the steps follow.
  StateGuard(const nb::list& steps, nb::object missing) : missing_(std::move(missing)) {
    for (const nb::handle step : steps) {
      steps_.push_back({nb::cast<size_t>(step[0]), nb::cast<Fetch>(step[1]), step[2],
                        nb::cast<Test>(step[3]), step[4]});
    }
  }

  /// The tensors, or None.
  nb::object match(nb::handle root) const {
    std::vector<nb::object> objects;
    objects.reserve(steps_.size() + 1);
    objects.push_back(nb::borrow(root));
    std::vector<PyObject*> tensors;
    for (const Step& step : steps_) {
      const nb::handle object = objects.emplace_back(fetch(step, objects[step.parent]));
      if (!passes(step, object, objects)) return nb::none();
      if (step.test == Test::kTensor) tensors.push_back(object.ptr());
    }
    nb::object result = own(PyTuple_New(std::ssize(tensors)));
    for (Py_ssize_t i = 0; PyObject* const tensor : tensors)
      PyTuple_SET_ITEM(result.ptr(), i++, Py_NewRef(tensor));
    std::ranges::sort(tensors);
    return std::ranges::adjacent_find(tensors) == tensors.end() ? result : nb::none();
  }

  /// For the garbage collector, since a function's globals may hold its guard.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const Step& step : nb::inst_ptr<StateGuard>(self)->steps_) {
      Py_VISIT(step.key.ptr());
      Py_VISIT(step.expected.ptr());
    }
    return 0;
  }

 private:
  struct Step {
    size_t parent;
    Fetch fetch;
    nb::object key;
    Test test;
    nb::object expected;
  };

  nb::object fetch(const Step& step, nb::handle parent) const {
    if (step.test == Test::kLength || step.test == Test::kKeys) return nb::borrow(parent);
    PyObject* const from = parent.ptr();
    PyObject* found = nullptr;
    if (step.fetch == Fetch::kKey) return step.key;
    if (step.fetch == Fetch::kItem) {
      // An earlier step has checked the length.
      return nb::borrow(PySequence_Fast_GET_ITEM(from, PyLong_AsSsize_t(step.key.ptr())));
    }
    if (step.fetch == Fetch::kAttribute) {
      found = PyType_Check(from) ? PyObject_GetAttr(from, step.key.ptr())
                                 : PyObject_GenericGetAttr(from, step.key.ptr());
    } else {
      found = PyDict_Check(from) ? Py_XNewRef(PyDict_GetItemWithError(from, step.key.ptr()))
                                 : PyObject_GetItem(from, step.key.ptr());
    }
    if (found != nullptr) return nb::steal(found);
    PyErr_Clear();
    return missing_;
  }

  static bool passes(const Step& step, nb::handle object, const std::vector<nb::object>& earlier) {
    switch (step.test) {
      case Test::kSame:
        return is_same(object, step.expected);
      case Test::kLength:
        return PyObject_Length(object.ptr()) == PyLong_AsSsize_t(step.expected.ptr());
      case Test::kKeys:
        return has_keys(object, step.expected);
      case Test::kAlias:
        return object.is(earlier[PyLong_AsSize_t(step.expected.ptr())]);
      default:
        return object.type().is(step.expected);
    }
  }

  std::vector<Step> steps_;
  nb::object missing_;
};

}  // namespace

void bind_state_guard(nb::module_& module) {
  nb::enum_<Fetch>(module, "Fetch")
      .value("ITEM", Fetch::kItem)
      .value("ENTRY", Fetch::kEntry)
      .value("ATTRIBUTE", Fetch::kAttribute)
      .value("KEY", Fetch::kKey);
  nb::enum_<Test>(module, "Test")
      .value("SAME", Test::kSame)
      .value("TYPE", Test::kType)
      .value("TENSOR", Test::kTensor)
      .value("LENGTH", Test::kLength)
      .value("KEYS", Test::kKeys)
      .value("ALIAS", Test::kAlias);
  static std::array<PyType_Slot, 2> slots = {
      {{Py_tp_traverse, reinterpret_cast<void*>(StateGuard::traverse)}, {0, nullptr}}};
  nb::class_<StateGuard>(module, "StateGuard", nb::type_slots(slots.data()))
      .def(nb::init<const nb::list&, nb::object>())
      .def("match", &StateGuard::match);
}

}  // namespace restride::python
