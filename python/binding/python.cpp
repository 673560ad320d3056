#include "python.h"

#include <unistd.h>

#include <set>

namespace restride::python {

namespace {

/// Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding it,
/// and unwinding through a destructor aborts the process. Such a thread sleeps instead.
template <class Acquire>
auto acquire_or_sleep(const Acquire& acquire) {
  try {
    return acquire();
  } catch (...) {
    while (true) pause();
  }
}

}  // namespace

void ReleaseGil::reacquire(PyThreadState* state) {
  acquire_or_sleep([&] { PyEval_RestoreThread(state); });
}

CallSite ReleaseGil::calling_line() {
  // Reports outlive code objects, so file names are kept for good. The GIL guards all three.
  static auto* const names = new std::set<std::string>;
  static PyObject* last_file = nullptr;
  static const char* last_name = nullptr;
  PyFrameObject* const frame = PyEval_GetFrame();
  if (frame == nullptr) return {};
  PyCodeObject* const code = PyFrame_GetCode(frame);
  const nb::object keep = nb::steal(reinterpret_cast<PyObject*>(code));
  if (code->co_filename != last_file) {
    const nb::object bytes =
        own(PyUnicode_AsEncodedString(code->co_filename, "utf-8", "backslashreplace"));
    last_name = names->emplace(PyBytes_AsString(bytes.ptr())).first->c_str();
    Py_XSETREF(last_file, Py_NewRef(code->co_filename));
  }
  return {last_name, PyFrame_GetLineNumber(frame)};
}

AcquireGil::AcquireGil() : state_(acquire_or_sleep(PyGILState_Ensure)) {}

nb::object call_on_any_thread(nb::handle function, const nb::tuple& arguments) {
  return own(
      acquire_or_sleep([&] { return PyObject_Call(function.ptr(), arguments.ptr(), nullptr); }));
}

std::shared_ptr<void> hold(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            // During shutdown the interpreter may be gone, and leaking is the only safe course.
            if (Py_IsInitialized() == 0) return;
            const AcquireGil acquired;
            Py_DECREF(held);
          }};
}

nb::handle loaded_module(const char* name) {
  PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), name);
  return module == Py_None ? nullptr : module;
}

nb::str to_python(std::string_view text) {
  return nb::borrow<nb::str>(own(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace")));
}

void wrong_type(std::string_view op, std::string_view what, nb::handle value,
                std::string_view expected) {
  const std::string message = fmt::format("{}: {} has type {}; it must be {}", op, what,
                                          Py_TYPE(value.ptr())->tp_name, expected);
  throw nb::type_error(message.c_str());
}

}  // namespace restride::python
