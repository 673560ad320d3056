#include "binding/runtime/python.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>

namespace restride::python {

namespace {

std::atomic<int> releases_under_way = 0;
std::atomic<bool> is_exiting = false;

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

AcquireGil::AcquireGil() : state_(acquire_or_sleep(PyGILState_Ensure)) {}

nb::object call_on_any_thread(nb::handle function, const nb::tuple& arguments) {
  return own(
      acquire_or_sleep([&] { return PyObject_Call(function.ptr(), arguments.ptr(), nullptr); }));
}

std::shared_ptr<void> hold(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            // During shutdown the interpreter may be gone, and leaking is the only safe course.
            if (Py_IsInitialized() == 0) return;
            ++releases_under_way;
            if (!is_exiting || PyGILState_Check() != 0) {
              const AcquireGil acquired;
              Py_DECREF(held);
            }
            --releases_under_way;
          }};
}

void finish_releases_at_exit() {
  is_exiting = true;
  const ReleaseGil released;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  while (releases_under_way > 0 && std::chrono::steady_clock::now() < deadline) usleep(200);
}

void fail_at_exit() {
  Py_AtExit([] {
    std::fflush(nullptr);
    _exit(1);
  });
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
